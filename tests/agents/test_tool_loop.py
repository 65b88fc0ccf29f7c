"""Replies that go wrong, through the real SDK."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probe_resume.pipeline.agents import context, conversation, tool_loop
from probe_resume.pipeline.agents.meter import Meter
from probe_resume.pipeline.agents.models.interface import Message, ToolCall
from probe_resume.pipeline.agents.models.scripted import Call, CutOff, Refuse, Say, api_error, in_order
from probe_resume.pipeline.agents.shortening import shorten, size
from probe_resume.pipeline.agents.tools import MAX_ARGUMENTS
from support.arms import ACCEPT, STATEMENT, SUBMIT, Clock, bash, reject, text_of

OVERFLOW = api_error(400, "context_length_exceeded")
both_apis = pytest.mark.parametrize("api", ["chat", "responses"])


def assert_every_call_is_answered(messages):
    asked = [call.id for message in messages for call in message.calls]
    assert asked == [message.call_id for message in messages if message.role == "tool"]


def within(characters, *steps):
    script = in_order(*steps)
    return lambda request: OVERFLOW if size(request.messages) > characters else script(request)


@both_apis
def test_bad_calls_are_explained_and_not_run(play, api):
    bad = {
        "not valid JSON": Call("bash", '{"command": "touch a'),
        "command: Field required": Call("bash", {"cmd": "touch a"}),
        "valid string": Call("bash", {"command": ["touch", "a"]}),
        "arguments: ": Call("bash", '["touch a"]'),
        "the tools are bash, submit": Call("python", {"code": "1"}),
        "cut off": CutOff("bash", {"command": "touch a"}),
        "NUL": bash("touch a\0b"),
    }
    played = play([*bad.values(), bash("true"), Say(""), Say("Done!"), SUBMIT], critic="none", api=api)
    for words, request in zip(bad, played.actor[1:], strict=False):
        assert words in request.messages[-1].text
    assert "called no tool" in played.actor[-1].messages[-1].text
    assert (played.outputs("actor"), played.episode.stop) == ([""], "claimed")
    assert_every_call_is_answered(played.actor[-1].messages)


def test_broken_arguments_are_not_sent_back(play):
    played = play([CutOff("bash"), Call("bash", "[" * 100_000), SUBMIT], critic="none")
    calls = [call for message in played.actor[-1].messages for call in message.calls]
    assert [json.loads(call.arguments) for call in calls] == [{}, {}]


@both_apis
def test_parallel_calls_run_in_order_up_to_the_claim(play, api):
    calls = [bash("echo 1 > answer.txt"), bash("echo 2 >> answer.txt"), SUBMIT, bash("rm answer.txt"), SUBMIT]
    played = play([calls, SUBMIT], [[reject(), ACCEPT], ACCEPT], api=api)
    assert (played.answers(), played.verdicts) == (["1\n2", "1\n2"], ["reject", "accept"])
    assert_every_call_is_answered(played.actor[-1].messages)


@pytest.mark.parametrize(
    ("reply", "stop", "replies"),
    [(Refuse(), "refused", 1), (Say("Hmm."), "stalled", 8), (Call("bash", "{"), "stalled", 8)],
)
def test_an_actor_that_gets_nowhere_makes_no_claim(play, reply, stop, replies):
    played = play(lambda _: reply)
    assert (played.episode.stop, played.episode.claims, len(played.actor)) == (stop, [], replies)


def test_a_malformed_verdict_is_asked_for_again(play):
    vague = Call("verdict", {"accept": "maybe", "requirements": [], "feedback": ""})
    played = play([SUBMIT], [vague, bash("true"), bash("true", "other"), ACCEPT])
    assert (played.verdicts, played.outputs("critic")) == (["accept"], [])


@both_apis
def test_nuls_and_lone_surrogates_reach_neither_shell_nor_transcript(play, api):
    odd = "a\0b\ud800c"
    claim = Call("submit", {"summary": odd})
    played = play(
        [[Say(odd), bash(f"echo {odd}")], Call(odd, {}), claim, claim], [reject(odd), ACCEPT], api=api
    )
    assert (played.verdicts, played.outputs("actor")) == (["reject", "accept"], [])
    assert "a\ufffdb\ufffdc" in played.actor[-1].messages[-1].text
    assert not any("\0" in event.text for event in played.events)


@both_apis
def test_overflow_shortens_old_output_for_the_actor_and_the_critic(play, api):
    steps = [bash(f"yes line{n} | head -1500") for n in range(8)]
    probes = [bash(f"yes probe{n} | head -1500", "candidate") for n in range(4)]
    played = play(within(30_000, *steps, SUBMIT), within(30_000, *probes, ACCEPT), api=api)
    assert played.verdicts == ["accept"]
    acting, judging = text_of(played.actor[-1]), text_of(played.critic[-1])
    assert acting.count("line7") == 1500 and 0 < acting.count("line0") < 100
    assert STATEMENT in acting and STATEMENT in judging and "It is done." in judging
    assert all(f"yes line{n}" in judging for n in range(8))
    assert_every_call_is_answered(played.actor[-1].messages)


def test_overflow_from_long_commands_drops_old_turns_and_keeps_the_feedback(play):
    steps = [bash(f": {n} {'x' * 5000}") for n in range(8)]
    played = play(within(20_000, SUBMIT, *steps, SUBMIT), [reject("Mind the gap."), ACCEPT])
    assert played.verdicts == ["reject", "accept"]
    assert "Mind the gap." in text_of(played.actor[-1])


def test_overflow_that_nothing_cures_ends_the_work(play):
    assert play(lambda _: OVERFLOW).episode.stop == "context_overflow"
    assert play([bash("seq 3000"), SUBMIT], lambda _: OVERFLOW).episode.stop == "no_verdict"


def test_an_endless_loop_is_bounded(play, monkeypatch):
    monkeypatch.setattr(tool_loop, "MAX_CALLS", 30)
    monkeypatch.setattr(conversation, "MAX_CHARACTERS", 30_000)
    played = play(lambda _: bash("seq 2000"))
    assert (played.episode.stop, len(played.outputs("actor"))) == ("call_cap", 30)
    assert max(size(request.messages[2:]) for request in played.actor) <= 30_000


def test_huge_arguments_are_neither_run_nor_sent_back_and_end_the_trial(play, monkeypatch):
    monkeypatch.setattr(context, "MAX_TRIAL_CHARACTERS", 3 * MAX_ARGUMENTS)
    played = play(lambda _: [bash("true"), bash(f"echo {'x' * MAX_ARGUMENTS}")])
    assert (played.episode.stop, played.episode.claims) == ("size_cap", [])
    assert played.outputs("actor") == ["", "", ""]
    assert "smaller pieces" in played.actor[-1].messages[-1].text
    assert size(played.actor[-1].messages) < 10_000


def test_a_wordy_critic_does_not_fill_the_actors_context(play):
    played = play(within(40_000, SUBMIT, SUBMIT), [reject("Start. " + "x" * 500_000), ACCEPT])
    assert "Start." in text_of(played.actor[1]) and "cat showed a wrong answer" in text_of(played.actor[1])
    assert len(played.actor) == 2


def test_each_result_tells_the_time_left(play):
    clock = Clock()

    def actor(_):
        clock.now += 100
        return SUBMIT if clock.now > 200 else bash("true")

    played = play(actor, critic="none", meter=Meter(600, clock=clock))
    assert [each.messages[-1].text for each in played.actor[1:]] == [
        "[exit code 0; 500 seconds left]",
        "[exit code 0; 400 seconds left]",
    ]


lengths = st.sampled_from([0, 10, 241, 300, 5000])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(lengths, st.lists(st.tuples(lengths, lengths), max_size=3), lengths), max_size=12))
def test_shortening_ends_and_never_parts_a_call_from_its_answer(turns):
    history = []
    for turn, (said, calls, told) in enumerate(turns):
        made = [ToolCall(id=f"{turn}.{n}", name="bash", arguments="c" * c) for n, (c, _) in enumerate(calls)]
        history.append(Message(role="assistant", text="s" * said, calls=made))
        history += [
            Message(role="tool", text="o" * o, call_id=f"{turn}.{n}") for n, (_, o) in enumerate(calls)
        ]
        history += [Message(role="user", text="t" * told)] if told else []
    for _ in range(30):
        history = shorten(history)
        assert_every_call_is_answered(history)
    assert size(history) <= 240
