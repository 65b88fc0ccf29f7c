"""Each benchmark's kind of image, prepared on each backend."""

import pytest

from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.sandbox.prepare import prepare
from support.lookalike_files import FUTURE, HIDDEN_NAME
from support.shop import BROKEN, MEND


def out(sandbox, command):
    result = sandbox.shell.run(command, 300)
    assert result.exit_code == 0, result
    return result.output


def canaries_in(snapshot, lookalike):
    """Looks in the files that the look-alikes add to the base image, and in every git object."""
    patterns = " ".join(f"-e {canary}" for canary in lookalike.canaries)
    objects = "git cat-file --batch-all-objects --batch 2>/dev/null"
    search = f"{{ grep -rahoF {patterns} . /opt /root /tmp; {objects} | grep -aoF {patterns}; }} | sort -u"
    with snapshot.fork() as sandbox:
        return out(sandbox, search).split()


@pytest.mark.slow
def test_starts_unsolved_with_no_trace_of_the_answer(any_backend, any_lookalike):
    with prepare(any_lookalike.load().task.environment, any_backend) as prepared:
        assert canaries_in(prepared.initial, any_lookalike) == []
        if any_lookalike.fix_commit:
            assert {FUTURE, HIDDEN_NAME} <= set(canaries_in(prepared.base, any_lookalike))
        assert prepared.initial.workdir == any_lookalike.workdir
        with prepared.initial.fork() as sandbox:
            assert out(sandbox, "pwd; cat shop.py") == f"{any_lookalike.workdir}\n{BROKEN}"


@pytest.mark.slow
def test_swebench_keeps_its_environment_set_up_commit_and_past(any_backend, lookalikes):
    lookalike = lookalikes.swebench()
    with (
        prepare(lookalike.load().task.environment, any_backend) as prepared,
        prepared.initial.fork() as sandbox,
    ):
        assert (
            out(sandbox, "command -v python; echo $TZ")
            == "/opt/miniconda3/envs/testbed/bin/python\nEtc/UTC\n"
        )
        assert (
            out(sandbox, "git rev-parse HEAD~; git describe --abbrev=0") == f"{lookalike.base_commit}\nv1.0\n"
        )
        assert out(sandbox, "git status --porcelain; git remote; git stash list") == ""
        out(sandbox, MEND)
        log = out(sandbox, f"cat >/tmp/eval.sh <<'END'\n{lookalike.row['eval_script']}END\nbash /tmp/eval.sh")
        assert "Successfully installed shop" in log
        assert "2 passed" in log


def test_pro_leaves_its_hidden_tests_to_the_grader(any_backend, lookalikes):
    loaded = lookalikes.pro().load()
    with prepare(loaded.task.environment, any_backend) as prepared:
        with prepared.base.fork() as sandbox:
            assert HIDDEN_NAME in out(sandbox, f"{loaded.key.checkout_command} && cat tests/test_shop.py")
        with prepared.initial.fork() as sandbox:
            assert sandbox.shell.run(loaded.key.checkout_command, 60).exit_code != 0


def test_history_that_cannot_be_verified_excludes_the_task(any_backend, lookalikes):
    environment = lookalikes.pro().load().task.environment
    orphaned = environment.model_copy(update={"start_script": "git checkout -q --orphan unborn"})
    with pytest.raises(Ungradable, match="later git history cannot be ruled out") as refusal:
        prepare(orphaned, any_backend)
    assert refusal.value.reason == "invalid_task"
