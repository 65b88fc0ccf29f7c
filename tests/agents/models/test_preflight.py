import os
import socket

import pytest

from probe_resume.pipeline.agents.models.preflight import preflight
from probe_resume.pipeline.agents.models.scripted import Say
from probe_resume.pipeline.agents.models.settings import ModelSettings, address_of, api_of
from probe_resume.pipeline.core.errors import InputError


@pytest.fixture
def dead_url(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/v1"


def refusal(need_price=False, **settings):
    with pytest.raises(InputError) as raised:
        preflight(ModelSettings(name="home-made", **settings), need_price=need_price)
    return str(raised.value)


def test_a_local_server_needs_no_key_and_sees_no_request(serve, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    client = serve(Say("First."))
    preflight(client.settings, need_price=True)
    assert client.ask().message.text == "First."


def test_a_hosted_endpoint_or_a_named_variable_needs_a_key(monkeypatch, dead_url):
    monkeypatch.setenv("OPENAI_API_KEY", " ")
    monkeypatch.setenv("https_proxy", dead_url)  # so that a broken check connects to nothing
    assert "set OPENAI_API_KEY" in refusal()
    assert "set CRITIC_KEY" in refusal(base_url=dead_url, key_variable="CRITIC_KEY")


def test_secrets_in_the_wrong_place_are_not_repeated(monkeypatch, dead_url):
    assert "sk-secret" not in refusal(base_url=dead_url, key_variable="sk-secret")
    assert "sk-secret" not in refusal(base_url=dead_url.replace("//", "//me:sk-secret@"))
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret\u200b")
    assert refusal(base_url=dead_url).endswith("Copy it again.")


def test_an_unreachable_endpoint_is_named_unless_a_proxy_may_reach_it(dead_url, monkeypatch):
    assert f"Cannot reach the model endpoint {dead_url}" in refusal(base_url=dead_url)
    monkeypatch.setenv("http_proxy", dead_url)
    preflight(ModelSettings(name="m", base_url=dead_url), need_price=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert "Cannot reach" in refusal(base_url=dead_url)


@pytest.mark.parametrize(
    "url", ["localhost:8000/v1", "ftp://localhost", "http://", "http://localhost:x", "http://[:"]
)
def test_a_malformed_url(url):
    assert "is not a URL" in refusal(base_url=url)


def test_a_url_with_the_route_in_it(dead_url):
    assert refusal(base_url=f"{dead_url}/chat/completions/").endswith(dead_url)


def test_a_cap_needs_a_price(dead_url):
    assert "so a cost cap cannot" in refusal(base_url=dead_url, need_price=True)


def test_options_cannot_change_the_model(dead_url):
    assert "`model`" in refusal(base_url=dead_url, options={"model": "other"})


def test_the_sdks_own_variable_counts_as_a_base_url(dead_url, monkeypatch):
    assert api_of(ModelSettings(name="m")) == "responses"
    monkeypatch.setenv("OPENAI_BASE_URL", dead_url)
    assert api_of(ModelSettings(name="m")) == "chat"
    assert dead_url in refusal()


def test_a_name_alone_finds_anthropic(monkeypatch):
    def route(name, **given):
        settings = ModelSettings(name=name, **given)
        return address_of(settings).url, api_of(settings), address_of(settings).key_variable

    anthropic = ("https://api.anthropic.com/v1", "messages", "ANTHROPIC_API_KEY")
    assert route("claude-x") == route("x", api="messages") == anthropic
    assert route("x", base_url="https://api.anthropic.com/") == anthropic
    assert route("claude-x", base_url="http://proxy/v1") == ("http://proxy/v1", "chat", "OPENAI_API_KEY")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://proxy")
    assert route("claude-x") == ("http://proxy", *anthropic[1:])
    assert route("gpt-x") == ("https://api.openai.com/v1", "responses", "OPENAI_API_KEY")
