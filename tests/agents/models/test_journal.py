from itertools import count

import pytest

from probe_resume.pipeline.agents.meter import Meter, OutOfTime
from probe_resume.pipeline.agents.models.interface import Message
from probe_resume.pipeline.agents.models.journal import Journaled
from probe_resume.pipeline.agents.models.scripted import Delay, Say


@pytest.fixture
def path(tmp_path):
    return tmp_path / "actor.jsonl"


@pytest.fixture
def attempt(serve, path):
    """attempt(*texts): the replies to one request for each text. A paid reply is a new number."""
    numbers = count()
    client = serve(lambda _: Say(str(next(numbers))))

    def run(*texts):
        model = Journaled(client.model, path)
        replies = (model.reply([Message(role="user", text=text)], [], Meter(600), "actor") for text in texts)
        return [int(reply.message.text) for reply in replies]

    return run


def test_each_reply_is_given_back_once_and_only_to_its_request(attempt):
    assert attempt("a", "a", "b") == [0, 1, 2]
    assert attempt("a", "c", "a", "a", "b") == [0, 3, 1, 4, 2]


@pytest.mark.parametrize(
    ("before", "after", "same"),
    [
        ("You have 3000 seconds left.", "You have 2987 seconds left.", True),
        ("==== 2 passed in 9.91s ====", "=== 2 passed in 70.02s (0:01:10) ===", True),
        ("Ran 3 tests in 0.004s\nreal\t0m0.110s", "Ran 3 tests in 0.010s\nreal\t1m2.000s", True),
        ("<A object at 0x7f3a5c0d1e50>", "<A object at 0x7f99aa001230>", True),
        ("Chunk ID: b53174\nOutput: a", "Chunk ID: cb9222\nOutput: a", True),
        ('"chunk_id":"f2","wall_time_seconds":0.1', '"chunk_id":"a9","wall_time_seconds":2e-6', True),
        ("2 passed in 1.00s", "3 passed in 1.00s", False),
        ("1 skipped", "2 skipped", False),
        ("assert a == b", "assert a = b", False),
        ("assert a == b", "assert a === b", False),
        ("[exit code 0]", "[exit code 1]", False),
    ],
)
def test_only_incidental_differences_are_overlooked(attempt, before, after, same):
    assert (attempt(before) == attempt(after)) == same


def test_a_file_torn_anywhere_loses_only_its_last_reply(attempt, path):
    attempt("a", "b")
    whole = path.read_bytes()
    for length in range(whole.index(b"\n") + 1, len(whole), 23):
        path.write_bytes(whole[:length])
        first, second = attempt("a", "b")
        assert first == 0 and second > 1
        assert attempt("a", "b") == [first, second]


def test_a_recalled_reply_counts_for_the_trial_but_is_not_charged_again(serve, api, path):
    class Account:
        def charge(self, usage):
            raise AssertionError("charged twice")

        def check(self):
            pass

    client, request = serve(Delay(0.2, Say("a")), api=api, price=None), [Message(role="user", text="a")]
    paid = Journaled(client.model, path).reply(request, [], client.meter, "critic")
    meter = Meter(600, account=Account(), clock=lambda: 0)
    assert Journaled(client.model, path).reply(request, [], meter, "critic") == paid
    assert meter.usage == client.meter.usage
    assert meter.seconds >= 0.2


def test_a_reply_that_came_too_late_is_not_paid_for_twice(serve, path):
    now = [0]
    client, request = serve(lambda _: (now.append(now[-1] + 601), Say("Late."))[1]), [Message(role="user")]
    for _ in range(2):
        with pytest.raises(OutOfTime):
            Journaled(client.model, path).reply(request, [], Meter(600, clock=lambda: now[-1]), "actor")
    assert len(client.requests) == 1
