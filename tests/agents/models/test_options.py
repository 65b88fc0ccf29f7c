import pytest

from probe_resume import InputError
from probe_resume.pipeline.agents.models.options import ModelOptions

OPENAI = ("https://api.openai.com/v1", "responses", "OPENAI_API_KEY")
ANTHROPIC = ("https://api.anthropic.com/v1", "messages", "ANTHROPIC_API_KEY")
PROXY = ("http://proxy/v1", "chat", "OPENAI_API_KEY")


@pytest.mark.parametrize(
    ("given", "actor", "critic"),
    [
        ({"model": "claude-a"}, ANTHROPIC, ANTHROPIC),
        ({"model": "gpt-a", "critic_model": "claude-b"}, OPENAI, ANTHROPIC),
        ({"model": "claude-a", "api": "messages", "critic_model": "gpt-b"}, ANTHROPIC, OPENAI),
        ({"model": "gpt-a", "critic_model": "b", "critic_api": "messages"}, OPENAI, ANTHROPIC),
        ({"model": "gpt-a", "critic_model": "claude-b", "base_url": PROXY[0]}, PROXY, PROXY),
        ({"model": "claude-a", "critic_model": "b", "critic_base_url": PROXY[0]}, ANTHROPIC, PROXY),
    ],
)
def test_each_model_gets_its_own_makers_endpoint_and_key(given, actor, critic):
    options = ModelOptions(**given)
    for again in (options, ModelOptions(**options.models_spelled_out())):
        assert [(one.base_url, one.api, one.key_variable) for one in again.model_settings()] == [
            actor,
            critic,
        ]


@pytest.mark.parametrize(
    ("given", "effort"), [({}, "high"), ({"critic_effort": "low"}, "low"), ({"critic_model": "other"}, None)]
)
def test_the_critic_has_the_actors_effort_only_on_the_same_model(given, effort):
    assert ModelOptions(model="m", effort="high", **given).model_settings()[1].effort == effort


def test_an_unknown_api_is_refused():
    with pytest.raises(InputError, match="chat or responses or messages"):
        ModelOptions(model="m", api="completions").model_settings()
