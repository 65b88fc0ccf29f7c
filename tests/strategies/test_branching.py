import pytest

from probe_resume.pipeline.agents.models.scripted import Call
from probe_resume.pipeline.strategies.restore_point import MAX_DEPTH
from support.arms import SUBMIT, bash

pytestmark = pytest.mark.slow


def test_restore_brings_back_files_directory_and_variables(play):
    look = bash('cat /testbed/answer.txt; echo "$PWD|$KEPT|$LATER"')
    played = play(
        [
            bash(
                "echo good > answer.txt; mkdir '/tmp/a b'; cd '/tmp/a b'; export KEPT='$(x) \"é'; sleep 987 &"
            ),
            Call("snapshot", {"name": "good"}),
            bash("echo bad > /testbed/answer.txt; cd /; export KEPT=lost LATER=1"),
            Call("snapshot", {}),
            Call("restore", {"name": "initial"}),
            look,
            Call("restore", {}),
            look,
            Call("restore", {"name": "typo"}),
            Call("restore", {"name": "good"}),
            look,
            SUBMIT,
        ],
        strategy="branching",
    )
    assert played.actor[0].tools == ["bash", "snapshot", "restore", "submit"]
    *_, at_start, _, at_latest, restored, at_good = played.outputs("actor")
    assert "No such file" in at_start and at_start.endswith("/testbed||")
    assert at_latest == "bad\n/|lost|1"
    assert at_good == 'good\n/tmp/a b|$(x) "é|'
    assert "sleep 987" in restored
    assert "there are: initial, good, 1" in played.actor[9].messages[-1].text
    assert (played.answers(), played.verdicts, played.critic) == (["good"], ["none"], [])


def test_the_deepest_chain_of_snapshots_still_forks_and_a_deeper_one_is_refused(play):
    step = [bash("echo x >> answer.txt"), Call("snapshot", {"name": "a"}), Call("restore", {})]
    played = play([step * MAX_DEPTH, step[:2], SUBMIT], strategy="branching")
    assert "which is the limit" in played.actor[-1].messages[-1].text
    assert played.answers()[0].count("x") == MAX_DEPTH + 1


def test_restore_undoes_a_wrecked_sandbox(play):
    wreck = [bash("rm -rf /testbed /opt /usr/bin; kill -9 -1; exit"), bash("ls")]
    steps = [bash("echo good > answer.txt"), Call("snapshot", {}), *wreck, Call("restore", {}), SUBMIT]
    assert play(steps, strategy="branching").answers() == ["good"]
