"""Limits that do not depend on the clock."""

from probe_resume.pipeline.agents.models.scripted import Say
from support.arms import ACCEPT, SUBMIT, bash, reject, text_of


def test_turns_are_the_actors_replies_over_all_rounds(play):
    actor = [bash("true"), Say(""), SUBMIT, [bash("touch late"), bash("true")], SUBMIT]
    played = play(actor, [bash("true", "candidate"), reject()], max_turns=3)
    assert (played.result.stop, played.verdicts, len(played.actor)) == ("out_of_turns", ["reject"], 4)
    told = [played.actor[number].messages[-1].text for number in (0, 1, 3)]
    assert [
        left in text for left, text in zip(("3 turns.", "2 turns left", "1 turn left"), told, strict=True)
    ] == [True] * 3
    assert "turn left" not in played.critic[1].messages[-1].text


def test_a_claim_made_with_the_last_turn_is_judged(play):
    assert play([SUBMIT], [ACCEPT], max_turns=1).result.stop == "accepted"


def test_tokens_are_shared_with_the_critic(play):
    played = play([bash("true"), SUBMIT], lambda _: bash("true", "candidate"), max_tokens=20_000)
    used = [event.usage.tokens for event in played.events if event.usage]
    assert (played.result.stop, played.verdicts) == ("out_of_tokens", ["none"])
    assert sum(used[:-1]) < 20_000 <= sum(used)
    assert f"{20_000 - used[0]} tokens left" in played.actor[1].messages[-1].text
    assert f"{20_000 - sum(used[:2])} tokens left" in text_of(played.critic[0])


def test_the_size_of_output_is_a_setting(play):
    def shown(**options):
        return len(play([bash("seq 50000"), SUBMIT], critic="none", **options).actor[1].messages[-1].text)

    assert 400 < shown(max_output=500) < 600
    assert 99_000 < shown(max_output=100_000) < 100_100
