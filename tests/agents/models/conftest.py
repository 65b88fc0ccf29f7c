from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from probe_resume.pipeline.agents.meter import Meter
from probe_resume.pipeline.agents.models import backoff
from probe_resume.pipeline.agents.models.interface import Message, Tool
from probe_resume.pipeline.agents.models.metered import connect
from probe_resume.pipeline.agents.models.scripted import ScriptedServer, in_order
from probe_resume.pipeline.agents.models.settings import ModelSettings, Price

BASH = Tool(name="bash", description="Run it.", parameters={"type": "object", "properties": {"command": {}}})


@pytest.fixture(autouse=True)
def key(monkeypatch, tmp_path):
    """A key for each test, so that none inherits the back-off of an earlier server on the same port."""
    secret = f"sk-canary-{tmp_path.name}"
    monkeypatch.setenv("OPENAI_API_KEY", secret)
    monkeypatch.setenv("ANTHROPIC_API_KEY", secret)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.delenv("ANTHROPIC_BASE_URL", raising=False)
    monkeypatch.setattr(backoff, "FIRST_DELAY", 0.005)
    return secret


@pytest.fixture(params=["chat", "responses", "messages"])
def api(request):
    return request.param


@pytest.fixture
def serve():
    """serve(*steps) or serve(script): a server, and a client of it."""
    with ExitStack() as stack:

        def start(*steps, **given):
            server = stack.enter_context(ScriptedServer(steps[0] if callable(steps[0]) else in_order(*steps)))
            defaults = {"name": "m", "base_url": server.base_url, "price": Price(input=2, output=10)}
            settings = ModelSettings(**{**defaults, **given})
            model, own_meter = connect(settings), Meter(600)

            def ask(*later, meter=own_meter):
                return model.reply([Message(role="user", text="Fix it."), *later], [BASH], meter, "actor")

            return SimpleNamespace(
                requests=server.requests, settings=settings, model=model, meter=own_meter, ask=ask
            )

        yield start
