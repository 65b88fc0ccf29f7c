import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from probe_resume.pipeline.agents.meter import Meter
from probe_resume.pipeline.agents.models.interface import Message
from probe_resume.pipeline.agents.models.metered import connect
from probe_resume.pipeline.agents.models.options import ModelOptions
from probe_resume.pipeline.agents.models.preflight import preflight
from probe_resume.pipeline.core.errors import HarnessFault


def test_the_client_in_the_manual_is_retried_and_metered(tmp_path, monkeypatch):
    class Busy(Exception):
        pass

    def complete(*_):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    outcomes = [Busy(), ("", (), 1000, 0), ("Hello.", (), 1000, 100), *[KeyError("a bug")] * 6]
    page = (Path(__file__).parents[3] / "docs/models.md").read_text(encoding="utf-8")
    (tmp_path / "my_client.py").write_text(page.split("```python\n")[1].split("```")[0])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "my_service", SimpleNamespace(Busy=Busy, complete=complete))
    settings, _ = ModelOptions(model="m", api="my_client:Client", price="2,10").model_settings()
    assert settings.base_url is None
    preflight(settings, need_price=True)

    model, meter, hello = connect(settings), Meter(600), [Message(role="user", text="Hi.")]
    assert model.reply(hello, [], meter, "actor").message.text == "Hello."
    assert meter.cost_usd == pytest.approx((2000 * 2 + 100 * 10) / 1e6)
    with pytest.raises(HarnessFault, match="a bug"):
        model.reply(hello, [], meter, "actor")


def test_a_crash_that_quotes_the_key_is_told_without_it_and_briefly(key, monkeypatch):
    def send(*_):
        raise ValueError(f"Illegal header value 'Bearer {key}' " + "x" * 100_000)

    monkeypatch.setitem(sys.modules, "leaky", SimpleNamespace(Client=lambda _: SimpleNamespace(send=send)))
    settings, _ = ModelOptions(model="m", api="leaky:Client", price="2,10").model_settings()
    with pytest.raises(HarnessFault, match="Illegal header value") as raised:
        connect(settings).reply([Message(role="user", text="Hi.")], [], Meter(600), "actor")
    assert key not in str(raised.value)
    assert len(str(raised.value)) < 1000
