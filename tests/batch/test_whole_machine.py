"""Tasks whose answer is more than the content of files. No interruption may change their grades."""

import json
import os
import subprocess
import sys

import pytest

import probe_resume
from probe_resume.pipeline.agents.models.scripted import ScriptedServer
from support.ordinary_user import ordinary_home, run_as_ordinary_user
from support.shop_agents import SUBMIT, bash, rows, turn
from support.task_rows import write_files

SET_ACL = (
    "python3 -c \"import os; os.setxattr('inbox', 'system.posix_acl_default', "
    "bytes.fromhex('02000000' '01000700ffffffff' '04000500ffffffff' '20000000ffffffff'))\""
)
# Each has the actor's commands, and a test that exits 0 for a right answer.
CASES = {
    "user": (
        ["useradd -m clerk", "install -d -o clerk -m 700 till", "su clerk -c 'echo 5 >till/cash'"],
        "[ $(su clerk -c 'cat till/cash') = 5 ] && ! su nobody -s /bin/sh -c 'cat till/cash'",
    ),
    "special-files": (
        ["chmod 711 /var/cache; mkfifo queue", "echo 1 >one; ln one two", "umask 077", "touch private"],
        "[ $(stat -c %a /var/cache private | xargs | tr ' ' -) = 711-600 ] && [ -p queue ] && "
        "echo 2 >one && grep -q 2 two",
    ),
    "large-file-and-random-name": (
        ["truncate -s 300M disk.img", "place=$(mktemp); echo $place >where", "echo right >$place"],
        "grep -q right $(cat where) && [ $(stat -c %s disk.img) = 314572800 ]",
    ),
    "acl": (["mkdir inbox", SET_ACL], "ls -ld inbox | grep -q '^d[^ ]*+'"),
}


def write_cases(folder, names):
    image = os.environ["PROBE_RESUME_TEST_BASE_IMAGE"]
    for name in names:
        commands, test = CASES[name]
        files = {
            "instruction.md": f"Case {name}.",
            "task.toml": f'[environment]\ndocker_image = "{image}"\nworkdir = "/srv"\n',
            "solution/solve.sh": "\n".join(["#!/bin/bash", *commands]),
            "tests/test.sh": f"#!/bin/bash\n{{ {test}; }}\necho $((!$?)) >/logs/verifier/reward.txt\n",
        }
        write_files(folder / name, files)
    return folder


def actor(request):
    name = next(name for name in CASES if f"Case {name}." in request.messages[1].text)
    return [*map(bash, CASES[name][0]), SUBMIT][turn(request)]


def outcomes(run):
    return {row["instance_id"]: row["outcome"] for row in rows(run)}


def run_with_pauses(tasks, out, **options):
    """Pauses after every reply."""
    with ScriptedServer(actor) as server:
        model = {"model": "m", "base_url": server.base_url, "price": "1,1", "critic": "none", "workers": 1}
        spent = 0.0
        for _ in range(50):
            batch = probe_resume.run(tasks, out, max_cost=spent + 1e-9, **model, **options)
            spent = batch.spent_usd
            if not batch.stopped:
                return len(server.requests)
    raise AssertionError("it gets no further")


def test_a_pause_after_every_reply_and_a_regrade_change_no_grade(docker_settings, cache, tmp_path):
    tasks, run = write_cases(tmp_path / "tasks", CASES), tmp_path / "run"
    replies = run_with_pauses(tasks, run, backend="local", cache=cache)
    assert replies == sum(len(commands) + 1 for commands, _ in CASES.values())
    assert outcomes(run) == dict.fromkeys(CASES, "resolved")

    probe_resume.regrade(run, tmp_path / "regraded", cache=cache)
    assert outcomes(tmp_path / "regraded") == outcomes(run)
    assert not any(row["claims"][0]["earlier_grade"] for row in rows(tmp_path / "regraded"))


def test_docker_keeps_owners_and_names_the_backend_that_keeps_an_acl(docker_settings, cache, tmp_path):
    tasks, run = write_cases(tmp_path / "tasks", ["user", "acl"]), tmp_path / "run"
    run_with_pauses(tasks, run, backend="docker", cache=cache, no_validate=True, only=["user"])
    probe_resume.regrade(run, tmp_path / "regraded", cache=cache)
    [regraded] = rows(tmp_path / "regraded")
    assert (regraded["outcome"], regraded["claims"][0]["earlier_grade"]) == ("resolved", False)

    probe_resume.validate(tasks, tmp_path / "acl", backend="docker", cache=cache, only=["acl"])
    [row] = rows(tmp_path / "acl")
    assert row["outcome"] == "error"
    assert "the ACL of /srv/inbox. Use --backend local" in row["detail"]


@pytest.mark.needs("docker")
def test_an_exclusion_for_want_of_users_says_so_and_ends_when_there_are_some(docker_settings):
    with ordinary_home() as home:
        tasks = write_cases(home / "tasks", ["user"])
        image = os.environ["PROBE_RESUME_TEST_BASE_IMAGE"]
        (home / "image.tar").write_bytes(subprocess.check_output(["docker", "save", image]))

        def validate(has_subordinate_ids):
            out = home / f"run-{has_subordinate_ids}"
            argv = [sys.executable, "-m", "probe_resume", "validate", tasks, "--out", out]
            argv += ["--image-template", f"docker-archive:{home}/image.tar"]
            done = run_as_ordinary_user(home, argv, has_subordinate_ids=has_subordinate_ids)
            assert "Sandboxes run on the local backend." in done.stderr, done.stderr
            assert ("They have one user" in done.stderr) != has_subordinate_ids
            return json.loads((out / "results.jsonl").read_text())

        alone = validate(has_subordinate_ids=False)
        assert alone["outcome"] == "excluded"
        assert "It needs a user besides root" in alone["detail"]
        assert "usermod --add-subuids" in alone["detail"]
        assert validate(has_subordinate_ids=True)["outcome"] == "resolved"
