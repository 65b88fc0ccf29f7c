"""Real sandboxes, with output that never repeats."""

import random
import secrets
import shutil
import time
from itertools import pairwise

import pytest

from probe_resume import Message
from probe_resume.pipeline.agents.checkpoints import saved_state, stored
from probe_resume.pipeline.agents.meter import Meter
from probe_resume.pipeline.agents.models.scripted import Call, Say, api_error
from probe_resume.pipeline.core.errors import CapReached, HarnessFault
from support.arms import ACCEPT, SUBMIT, Clock, bash, output_in, player, reject, text_of
from support.interrupted import Allowance, Killed, with_pauses
from support.shop_agents import turn

NOISE = "head -c 9 /dev/urandom | base64"
INTERRUPTED = "Your work was interrupted"


def steps(*replies):
    return lambda request: replies[turn(request)]


def killed_at(play, folder, replies, *scripts, **options):
    class Fatal(Allowance):
        def charge(self, usage):
            super().charge(usage)
            if self.billed == replies:
                raise Killed

    with pytest.raises(Killed):
        play(*scripts, meter=Meter(600, account=Fatal(10**6)), checkpoint=folder, **options)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "FREE_SECONDS", 10**6)  # however busy the machine is
    return tmp_path / "checkpoint"


@pytest.mark.slow
def test_a_kill_costs_one_reply_and_keeps_files_and_shell(any_backend, shop_environment, folder, tmp_path):
    actor = steps(
        bash(
            f"{NOISE} | tee token; mv tests /opt/moved; ln -s token $'\\xff'; mkdir empty; chmod 751 shop.py"
        ),
        bash("cd empty; plain=1; export shared=2; greet() { echo hello; }; sleep 777 &"),
        bash(
            "cat ../$'\\xff'; echo $PWD $plain $(printenv shared) $(greet) $(stat -c %a ../shop.py)"
            "; ls .. /opt"
        ),
        SUBMIT,
    )
    with any_backend.base(shop_environment) as start, player(start, tmp_path) as play:
        killed_at(play, folder, 3, actor, critic="none")
        played = play(actor, checkpoint=folder, critic="none")
        token, _, seen = played.outputs("actor")
        assert seen.split()[:6] == [token, "/testbed/empty", "1", "2", "hello", "751"]
        assert "moved" in seen.split()
        assert "tests" not in seen.split()
        assert (len(played.actor), played.meter.usage["actor"].replies) == (2, 4)
        assert "- sleep 777" in played.actor[0].messages[-1].text
        assert text_of(played.actor[1]).count(INTERRUPTED) == 1


@pytest.mark.slow
def test_pauses_cost_nothing_and_change_no_request(play, folder):
    asked = []

    def actor(request):
        asked.append(request)
        return [bash(f"{NOISE} | tee answer.txt"), SUBMIT, bash("cat answer.txt"), SUBMIT][turn(request)]

    def critic(request):
        probes = [bash(f"{NOISE} | tee mine", "candidate"), bash("cat mine answer.txt", "candidate")]
        return [*probes, ACCEPT if "actor_was_told" in text_of(request) else reject()][turn(request)]

    played, billed = with_pauses(play, folder, actor, critic)
    assert (played.verdicts, billed) == (["reject", "accept"], 10)
    token = played.outputs("actor")[0]
    assert played.answers() == played.outputs("actor") == [token, token]
    written, read = played.outputs("critic")[:2]
    assert read.split() == [written, token]
    for earlier, later in pairwise(asked):  # so the provider's cache still serves
        assert later.messages[: len(earlier.messages)] == earlier.messages
    assert INTERRUPTED not in text_of(asked[-1])
    assert sum(event.kind == "reply" for event in played.events) == 10


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["restart", "mcts", "branching"])
def test_every_strategy_ends_as_it_would_have(play, folder, strategy):
    write = bash(f"{NOISE}; echo x >>answer.txt")
    script = {
        "restart": [write, SUBMIT],
        "mcts": [*[bash(":")] * 4, write, write, SUBMIT],
        "branching": [write, Call("snapshot", {}), write, Call("restore", {}), write, SUBMIT],
    }[strategy]
    scripts, options = (steps(*script), lambda _: reject()), {"strategy": strategy, "max_rounds": 2}
    calm = play(*scripts, **options)
    played, billed = with_pauses(play, folder, *scripts, every=5 if strategy == "mcts" else 2, **options)
    assert billed == len(calm.actor + calm.critic)
    assert (played.result.stop, played.answers()) == (calm.result.stop, calm.answers())
    assert [event.kind for event in played.events] == [event.kind for event in calm.events]


def test_the_clock_goes_on_from_where_it_was(play, folder):
    clock = Clock()

    def actor(request):
        clock.now += 100
        return [bash(":"), bash(":"), SUBMIT][turn(request)]

    with pytest.raises(CapReached):
        play(actor, meter=Meter(600, account=Allowance(2), clock=clock), checkpoint=folder, critic="none")
    clock.now += 5000
    played = play(actor, meter=Meter(600, clock=clock), checkpoint=folder, critic="none")
    assert (played.meter.seconds, played.result.claims[0].seconds) == (300, 300)


@pytest.mark.slow
def test_a_log_that_is_cut_anywhere_goes_on(play, folder, tmp_path):
    actor = steps(*(bash(f"echo {n} >>answer.txt") for n in range(3)), SUBMIT)
    play(actor, checkpoint=folder, critic="none")
    whole = (folder / "steps.jsonl").read_bytes()
    for length in random.Random(1).sample(range(len(whole)), 4) + list(range(len(whole), 0, -300))[:6]:
        cut = shutil.copytree(folder, tmp_path / f"cut-{length}", dirs_exist_ok=True)
        (cut / "steps.jsonl").write_bytes(whole[:length])
        played = play(actor, checkpoint=cut, critic="none")
        assert played.answers() == ["0\n1\n2"]
        assert len(played.actor) <= 5 - whole[:length].count(b"reply to actor")
    assert play(actor, checkpoint=cut, critic="none").actor == []


@pytest.mark.parametrize("why", ["too large", "too slow", "damaged"])
def test_where_files_are_not_saved_commands_are_run_again(play, folder, monkeypatch, why):
    if why == "too large":
        monkeypatch.setattr(saved_state, "MAX_BYTES", 1000)
    if why == "too slow":
        monkeypatch.setattr(stored, "FREE_SECONDS", -1)
        monkeypatch.setattr(stored, "SHARE_OF_TIME", -1)
    actor = steps(
        bash("seq 1000 >big"), bash("cd /tmp; wc -l </testbed/big >count"), bash("cat count"), SUBMIT
    )
    killed_at(play, folder, 3, actor, critic="none")
    for content in folder.glob("?" * 64) if why == "damaged" else ():
        content.write_bytes(b"")
    played = play(actor, checkpoint=folder, critic="none")
    assert (played.outputs("actor")[-1], len(played.actor)) == ("1000", 2)
    assert "your last 2 command(s) were run again" in played.actor[0].messages[-1].text


def test_a_pause_saves_what_was_not_saved_yet(play, folder, monkeypatch):
    monkeypatch.setattr(stored, "FREE_SECONDS", -1)
    monkeypatch.setattr(stored, "SHARE_OF_TIME", -1)
    played, _ = with_pauses(play, folder, steps(bash(f"{NOISE} | tee answer.txt"), SUBMIT), critic="none")
    assert played.answers() == played.outputs("actor")


@pytest.mark.slow
def test_a_checkpoint_grows_with_what_is_new_and_drops_what_is_replaced(play, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_BYTES_BETWEEN_SWEEPS", 0)

    def size_after(turns):
        place = tmp_path / str(turns)
        work = [bash(f"seq 500; echo {n} >file{n}; head -c 99999 /dev/urandom >big") for n in range(turns)]
        play([*work, SUBMIT], checkpoint=place, critic="none")
        assert sum(file.stat().st_size == 99999 for file in place.iterdir()) <= 2
        return (place / "steps.jsonl").stat().st_size

    assert size_after(30) < 3 * size_after(10)


@pytest.mark.slow
def test_saving_takes_no_output_from_a_background_job(play, folder):
    job = "(for n in $(seq 200); do echo line$n; sleep 0.001; done) &"
    played = play([bash(job), *[bash(":")] * 5, bash("wait"), SUBMIT], checkpoint=folder, critic="none")
    assert [word for word in " ".join(played.outputs("actor")).split() if word.startswith("line")] == [
        f"line{n}" for n in range(1, 201)
    ]


def test_the_fault_that_ended_one_try_does_not_end_the_next(play, folder):
    with pytest.raises(HarnessFault):
        play([bash(":"), *[api_error(400, "odd")] * 5], checkpoint=folder, critic="none")
    played = play([SUBMIT], checkpoint=folder, critic="none")
    assert (played.result.stop, len(played.actor)) == ("claimed", 1)


@pytest.mark.slow
def test_a_live_claim_gets_its_processes_back(live_settings, shop_environment, folder, tmp_path):
    from probe_resume.pipeline.sandbox.backends import Backends

    scripts = steps(bash("sleep 777 &"), SUBMIT), steps(bash(":", "candidate"), ACCEPT)
    with Backends(live_settings) as backends:
        start = backends.choose(shop_environment, True).base(shop_environment)
        with start, player(start, tmp_path) as play:
            killed_at(play, folder, 4, *scripts)
            [claim] = play(*scripts, checkpoint=folder).result.claims
            with claim.state.fork() as sandbox:
                assert sandbox.processes() == ["sleep 777"]


class Timed:
    """Its requests never repeat."""

    def __init__(self, job):
        self.job, self.messages = job, []

    def work(self, shell, feedback):
        output = "Begin."
        while True:
            self.messages.append(Message(role="user", text=f"{output} {time.time()}"))
            self.messages.append(self.job.ask(self.messages))
            if self.messages[-1].text == "done":
                return "done"
            output = shell.run(self.command(self.messages[-1].text), 30).output

    def command(self, text):
        return text


class Random(Timed):
    def command(self, text):
        return f"{text} # {secrets.token_hex()}" if "second" in text else text


def own_client():
    own_client.calls += 1
    return secrets.token_hex()


class OwnClient:
    def __init__(self, job):
        self.job = job

    def work(self, shell, feedback):
        def ask():
            self.job.charge(0.5)
            return own_client()

        for _ in range(3):
            shell.run(f"echo {self.job.once(ask)} | tee -a answer.txt", 30)
        return "done"


SAYS = steps(Say(f"{NOISE} | tee answer.txt"), Say("echo second >>answer.txt"), Say(":"), Say("done"))


@pytest.mark.slow
def test_a_python_agent_is_continued(play, folder):
    played, billed = with_pauses(play, folder, SAYS, agent=f"{__name__}:Timed", critic="none")
    assert (billed, played.answers()) == (4, [f"{played.outputs('actor')[0]}\nsecond"])


@pytest.mark.slow
def test_a_python_agent_that_takes_another_way_goes_on_from_there(play, folder, caplog):
    options = {"agent": f"{__name__}:Random", "critic": "none"}
    killed_at(play, folder, 4, SAYS, **options)
    played = play(SAYS, checkpoint=folder, **options)
    assert (len(played.actor), played.answers()) == (2, [f"{played.outputs('actor')[0]}\nsecond"])
    assert "did not repeat its earlier steps" in caplog.text


@pytest.mark.slow
def test_an_agents_own_client_is_paid_once(play, folder):
    own_client.calls = 0
    played, billed = with_pauses(play, folder, [], agent=f"{__name__}:OwnClient", critic="none")
    assert (own_client.calls, billed, played.meter.cost_usd) == (3, 3, 1.5)
    assert output_in(played.result.claims[0].state, "cat answer.txt").split() == played.outputs("actor")
    assert sum(event.kind == "reply" for event in played.events) == 3
