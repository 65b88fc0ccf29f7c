import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probe_resume.pipeline.core.exchanges import ChatMessage, Exchange, Exchanges, StoredExchange

REPLY = ChatMessage(role="assistant", text="ok")
TOOLS = ({"name": "bash", "description": "x" * 500},)


def told(text):
    return ChatMessage(role="user", text=text)


def stored_lines(exchanges):
    writer = Exchanges()
    for exchange in exchanges:
        writer.add(stored := writer.to_store(exchange))
        yield stored.model_dump_json(exclude_defaults=True)


TEXTS = st.builds(
    lambda start, end: told("é" * start + end), st.sampled_from([0, 150, 200]), st.text("ab", max_size=2)
)


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.builds(Exchange, st.lists(TEXTS, max_size=6), st.sampled_from([(), TOOLS]), st.just(REPLY)))
)
def test_every_request_comes_back_whole(exchanges):
    reader = Exchanges()
    lines = stored_lines(exchanges)
    assert [reader.add(StoredExchange.model_validate_json(line)) for line in lines] == exchanges


def history(turns, name=""):
    return [each for n in range(turns) for each in (told(f"{name}{n:0200}"), REPLY)]


@pytest.mark.parametrize(
    "request_at",
    [
        history,
        lambda n: history(n // 2, "ab"[n % 2]),  # two agents take turns
        lambda n: [told(f"It is turn {n}."), *history(n)],
        lambda n: [told(x.text[-5:]) for x in history(n)[:-4]] + history(n)[-4:],  # old output is hidden
        lambda n: [told("the same")] * n,
        lambda n: [told("".join(x.text for x in history(n)))],
    ],
)
def test_twice_the_turns_take_about_twice_the_room(request_at):
    def size(turns):
        return sum(map(len, stored_lines(Exchange(request_at(n), TOOLS, REPLY) for n in range(1, turns + 1))))

    assert size(80) < 2.2 * size(40)
