import pytest

from probe_resume.pipeline.agents.meter import Meter, OutOfMoney
from probe_resume.pipeline.agents.models.scripted import Raw, Say
from probe_resume.pipeline.agents.models.settings import Price
from probe_resume.pipeline.core.errors import BatchStopped

CHAT = {"prompt_tokens": 10_000, "prompt_tokens_details": {"cached_tokens": 8000}, "completion_tokens": 500}
RESPONSES = {"input_tokens": 10_000, "input_tokens_details": {"cached_tokens": 8000}, "output_tokens": 500}


def billed(usage):
    return Raw(200, {"choices": [{"message": {"content": "a"}}], "output": [], "usage": usage})


@pytest.mark.parametrize(
    ("settings", "micro_dollars"),
    [
        ({"price": Price(input=2, cached=0.5, output=10)}, 2000 * 2 + 8000 * 0.5 + 500 * 10),
        ({"price": Price(input=2, cached=0, output=10)}, 2000 * 2 + 500 * 10),
        ({"price": Price(input=2, output=10)}, 10_000 * 2 + 500 * 10),
        ({"price": None, "name": "gpt-4o-2024-08-06"}, 2000 * 2.5 + 8000 * 1.25 + 500 * 10),
    ],
)
def test_cached_tokens_have_their_own_price(serve, api, settings, micro_dollars):
    usage = serve(billed(CHAT if api == "chat" else RESPONSES), api=api, **settings).ask().usage
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens) == (10_000, 8000, 500)
    assert usage.cost_usd == pytest.approx(micro_dollars / 1e6)


def test_reasoning_that_shows_only_in_the_total_is_output(serve):
    assert serve(billed({**CHAT, "total_tokens": 12_000})).ask().usage.output_tokens == 2000


def test_an_unknown_model_has_tokens_and_no_cost(serve):
    usage = serve(billed(CHAT), name="home-made", price=None).ask().usage
    assert (usage.input_tokens, usage.cost_usd) == (10_000, None)


@pytest.mark.parametrize(
    "usage", [None, {}, "x", {"prompt_tokens": 0, "completion_tokens": 0}, {**CHAT, "prompt_tokens": -1}]
)
def test_a_reply_without_counts_stops_a_capped_trial(serve, usage):
    client, meter = serve(billed(usage)), Meter(600, max_cost=1)
    assert client.ask(meter=meter).usage.cost_usd is None
    with pytest.raises(BatchStopped, match="cap cannot be enforced"):
        client.ask(meter=meter)


def test_a_free_model_needs_no_counts(serve):
    assert serve(billed(None), price=Price(input=0, output=0)).ask().usage.cost_usd == 0


def test_nothing_is_sent_past_the_cap(serve):
    client, meter = serve(billed(CHAT), Say("b")), Meter(600, max_cost=0.01)
    client.ask(meter=meter)
    with pytest.raises(OutOfMoney):
        client.ask(meter=meter)
    assert len(client.requests) == 1
