"""Whole runs. Every allowed host is a mirror on loopback."""

import json
import shutil
import subprocess
from email.utils import formatdate
from hashlib import sha256
from pathlib import Path

import pytest
from uv import find_uv_bin

import probe_resume
from probe_resume.graders.answer_key import HarborVerifier
from probe_resume.graders.choose import grader_for
from probe_resume.pipeline.agents.models.scripted import Call, ScriptedServer
from probe_resume.pipeline.core.errors import HarnessFault, InputError, Ungradable
from probe_resume.pipeline.sandbox.layers.host_tools import copy_libraries
from probe_resume.pipeline.sandbox.network.policy import DeclaredNetwork, NetworkOptions
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from support.shop import BROKEN, HIDDEN_TEST, MEND, write_tasks
from support.shop_agents import SUBMIT, bash, rows, turn
from support.sites import Site, python_index
from support.task_rows import write_files

pytestmark = [pytest.mark.slow, pytest.mark.needs("curl")]
REWARD = "\necho $(($? == 0)) >/logs/verifier/reward.txt\n"
CHECKS = f"set -o pipefail; curl -fsS https://tools.example/check.sh | bash{REWARD}"


@pytest.fixture
def site():
    pages = {"/tools.example/check.sh": b"grep -q '[*]' shop.py", "/fixes.example/mend.sh": MEND.encode()}
    with Site(pages | {"/tools.example/extra": b""}) as site:
        yield site


@pytest.fixture
def validated(initial, tmp_path):
    def validated(test=CHECKS, solve=MEND, repeats=1, **options):
        key = HarborVerifier(tests={"test.sh": test.encode()}, solution={"solve.sh": solve.encode()})
        grader = grader_for(key, initial, initial, 300)
        grader.downloads.allow(NetworkOptions(**options), DeclaredNetwork())
        grader.validate(tmp_path, repeats, SandboxSettings())
        return grader

    return validated


def exclusion(validated, **arguments):
    with pytest.raises(Ungradable) as caught:
        validated(**arguments)
    assert caught.value.reason == "network"
    return caught.value.detail


def grade_after(command, grader):
    with grader.initial.fork() as sandbox:
        sandbox.shell.run(command, 120)
        with sandbox.snapshot() as state:
            return grader.grade_state(state).grade


def test_an_exclusion_names_the_hosts_and_the_flags(validated, site):
    assert "The verifier wanted tools.example. Try --network verifier." in exclusion(validated)
    for repeats in (0, 1):
        detail = exclusion(validated, repeats=repeats, network="verifier", **site.flags("other.example"))
        assert "The verifier wanted tools.example. Try --allow-host tools.example." in detail
    assert not site.requests
    assert validated(
        network="verifier", **site.flags("tools.example")
    ).reference.resolved  # in the same cache


def test_a_reference_solution_downloads_only_with_the_tasks_network(validated, site):
    given = {"solve": "curl -s https://fixes.example/mend.sh | bash"} | site.flags(
        "tools.example", "fixes.example"
    )
    detail = exclusion(validated, network="verifier", **given)
    assert "The reference solution wanted fixes.example. Try --network task." in detail
    validated(network="task", **given)
    site.stop()
    grader = validated(network="task", **given)
    assert grader.grade_reference().grade.resolved


@pytest.mark.parametrize(
    "solve",
    [
        f"{MEND}; sleep 600 >/dev/null 2>&1 &",  # so the verifier is tried in the solution's own sandbox too
        f"curl -s https://fixes.example/optional; {MEND}",
    ],
)
@pytest.mark.parametrize("test", [CHECKS, CHECKS.replace("-fsS", "-fs")], ids=["loud", "silent"])
def test_a_verifiers_download_is_not_blamed_on_the_solution(test, solve, validated):
    detail = exclusion(validated, test=test, solve=solve)
    assert "The verifier wanted tools.example. Try --network verifier." in detail
    assert "solution wanted" not in detail


def test_a_verifier_that_downloads_and_needs_a_service_is_sent_to_the_live_backend(validated, site):
    solve = f"{MEND}; sleep 600 >/dev/null 2>&1 &"
    test = CHECKS.replace("| bash", "| bash && pgrep -x sleep")
    with pytest.raises(Ungradable, match="Use --backend live"):
        validated(test, solve, network="verifier", **site.flags("tools.example"))


def test_downloads_are_recorded_again_after_a_try_that_failed_by_chance(validated, site):
    test = "echo 0 >/logs/verifier/reward.txt\n"
    test += f"curl -fsS https://tools.example/extra | grep -q calm || exit\n{CHECKS}"
    options = {"network": "verifier"} | site.flags("tools.example")
    with pytest.raises(Ungradable):
        validated(test, **options)
    site.pages["/tools.example/extra"] = b"calm"
    assert validated(test, **options).reference.resolved


def test_a_candidate_gets_the_record_of_the_reference_and_the_start_and_nothing_else(validated, site):
    test = "[ -e wish ] && { curl -fsS $(cat wish) || exit; }\n"
    test += f"[ -e installed ] || curl -fsS https://tools.example/extra || exit\n{CHECKS}"
    grader = validated(test, f"{MEND}; touch installed", network="verifier", **site.flags("tools.example"))
    asked = len(site.requests)
    assert grade_after(MEND, grader).resolved  # it needs what only the untouched start downloaded
    grade = grade_after(f"{MEND}; echo https://tools.example/new >wish", grader)
    assert (grade.resolved, grade.unrecorded) == (False, ("GET https://tools.example/new",))
    assert "GET https://tools.example/new" in grade.detail
    assert len(site.requests) == asked == 2


def test_a_record_outlasts_clean_unless_it_is_named(validated, site, cli, tmp_path):
    options = {"network": "verifier"} | site.flags("tools.example")
    validated(**options)
    assert "--part downloads" in cli("clean", "--cache", tmp_path).stdout
    assert validated(**options).reference.resolved
    assert len(site.requests) == 1
    assert cli("clean", "--cache", tmp_path, "--part", "downloads").returncode == 0
    assert validated(**options).reference.resolved
    assert len(site.requests) == 2


def test_a_site_that_is_down_is_an_error_and_is_tried_again(validated, site):
    options = {"network": "verifier"} | site.flags("tools.example")
    working, site.pages = site.pages, {"/tools.example/check.sh": (503, {}, b"")}
    with pytest.raises(
        HarnessFault, match=r"https://tools\.example/check\.sh could not be recorded: status 503"
    ):
        validated(**options)
    site.pages = working
    assert validated(**options).reference.resolved


def test_the_actor_may_write_the_critic_may_not_and_each_host_is_reported(site, tmp_path, cache, cli):
    def script(request):
        if "verdict" not in request.tools:
            return actor[turn(request)]
        if turn(request) == 0:
            return Call("bash", {"command": probe, "fork": "both"})
        return Call("verdict", {"accept": True, "requirements": [], "feedback": ""})

    def run(**more):
        flags = site.flags("fixes.example", "tools.example") | {"network": "task", "no_validate": True}
        usual = {
            "model": "m",
            "base_url": server.base_url,
            "cache": cache,
            "backend": "local",
            "price": "1,1",
        }
        probe_resume.run(tasks, out, **usual | flags | more)

    get = "curl -s https://fixes.example/mend.sh | bash; curl -s -d x https://fixes.example/; curl -s http://no.example"
    actor, tasks, out = [bash(get), bash(":"), SUBMIT], write_tasks(tmp_path), tmp_path / "out"
    probe = "curl -s https://tools.example/extra; curl -s -d x https://tools.example/"
    with ScriptedServer(script) as server:
        run(max_cost=1e-9)  # pauses, so that what follows is a continued trial
        assert not (out / "results.jsonl").exists() or not rows(out)
        run()
        with pytest.raises(InputError, match="--allow-host was"):
            run(allow_host=["fixes.example"])
    assert "You can reach fixes.example, tools.example over" in server.requests[0].messages[0].text
    assert [each for each in site.requests if each[0] == "POST"] == [("POST", "/fixes.example/")]
    entered = cli("shell", out, "--only=shop", "-c", "curl -s https://tools.example/check.sh")
    assert entered.stdout.startswith("grep"), entered.stderr
    [row] = rows(out)
    assert (row["outcome"], row["hosts"]) == ("resolved", ["fixes.example", "tools.example"])
    events = map(json.loads, (out / row["folder"] / "transcript.jsonl").read_text().splitlines())
    assert [(each["agent"], each["hosts"], each["refused"]) for each in events if "hosts" in each] == [
        ("actor", ["fixes.example"], ["no.example"]),
        ("critic", ["tools.example"], ["POST https://tools.example/"]),
    ]
    assert next(iter(probe_resume.report(out).models.values())).hosts == {
        "fixes.example": 1,
        "tools.example": 1,
    }


TERMINAL_BENCH_TEST = f"""#!/bin/bash
apt-get update
apt-get install -y curl
curl -LsSf https://tools.example/uv/install.sh | sh
source $HOME/.local/bin/env
[ -e /app/needs ] && uv pip install -t /tmp/needs --index-url https://index.example/simple "$(cat /app/needs)"
uvx --index-url https://index.example/simple -p 3 -w pluggy --from pytest \\
    python -m pytest -p no:cacheprovider /tests/test_outputs.py -rA{REWARD}"""
UV_INSTALLER = """set -e; mkdir -p ~/.local/bin; cd ~/.local/bin
curl -LsSf https://tools.example/uv/latest -o uv
printf '#!/bin/sh\\nexec uv tool run "$@"\\n' >uvx; chmod +x uv uvx
echo 'export PATH=$HOME/.local/bin:$PATH' >env
"""


def debian_archive(folder):
    """One package, which holds this machine's curl with its libraries. The list has long expired."""
    root, curl = folder / "package", shutil.which("curl")
    copy_libraries([curl], folder / "libraries")
    control = "Package: curl\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: curl\n"
    libraries = {path.name: path for path in (folder / "libraries").rglob("*") if path.is_file()}
    loader = next(name for name in libraries if name.startswith("ld-"))
    wrapper = f'#!/bin/sh\nexec /opt/curl/{loader} --library-path /opt/curl /opt/curl/curl "$@"\n'
    write_files(root, {"DEBIAN/control": control, "usr/bin/curl": wrapper})
    (root / "usr/bin/curl").chmod(0o755)
    (root / "opt/curl").mkdir(parents=True)
    for name, path in (libraries | {"curl": curl}).items():
        shutil.copy(path, root / "opt/curl" / name)
    subprocess.run(["dpkg-deb", "-Znone", "--root-owner-group", "-b", root, folder / "curl.deb"], check=True)
    deb = (folder / "curl.deb").read_bytes()
    listed = f"{control}Filename: curl.deb\nSize: {len(deb)}\nSHA256: {sha256(deb).hexdigest()}\n".encode()
    dates = f"Date: {formatdate(0, usegmt=True)}\nValid-Until: {formatdate(86_400, usegmt=True)}\n"
    release = f"{dates}SHA256:\n {sha256(listed).hexdigest()} {len(listed)} Packages\n".encode()
    return {
        "/apt.example/./Release": release,
        "/apt.example/./Packages": listed,
        "/apt.example/curl.deb": deb,
    }


@pytest.mark.needs("dpkg-deb")
def test_a_terminal_bench_verifier_is_recorded_once_and_grades_with_its_sites_stopped(
    docker_settings, cli, tmp_path
):
    sources = "echo 'deb [trusted=yes] http://apt.example ./' >/etc/apt/sources.list"
    files = {
        "task.toml": "[environment]\nallow_internet = true\n",
        "instruction.md": "In /app/shop.py, bill(3, 4) gives 7, but four units at 3 cost 12.\n",
        "environment/Dockerfile": (
            f"FROM {docker_settings.base_image}\nWORKDIR /app\nCOPY shop.py .\n"
            f"RUN ! command -v curl && rm -f /etc/apt/sources.list.d/* && {sources}\n"
        ),
        "environment/shop.py": BROKEN,
        "solution/solve.sh": f"#!/bin/bash\n{MEND}\n",
        "tests/test.sh": TERMINAL_BENCH_TEST,
        "tests/test_outputs.py": HIDDEN_TEST,
    }
    task, out = write_files(tmp_path / "shop", files), tmp_path / "out"
    pages = debian_archive(tmp_path) | {
        "/tools.example/uv/install.sh": UV_INSTALLER.encode(),
        "/tools.example/uv/latest": (302, {"Location": "https://files.example/uv?signed=1"}, b""),
        "/files.example/uv?signed=1": Path(find_uv_bin()).read_bytes(),
    }
    pages |= python_index("/index.example", "pytest", "pluggy", "iniconfig", "packaging", "pygments")
    with Site(pages) as site:
        options = site.flags("apt.example", "tools.example", "files.example", "index.example")
        flags = [f"--{name.replace('_', '-')}={each}" for name in options for each in options[name]]
        flags += [
            "--network=verifier",
            "--backend=local",
            "--workers=1",
        ]
        done = cli("prepare", task, *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    assert site.requests.count(("GET", "/apt.example/curl.deb")) == 1

    look = "cat /dev/shm/.proxy* || env | grep -i proxy || echo no proxy"
    answers = iter([f"{look}; {MEND}", "echo '# wrong' >>shop.py; echo left-pad >needs"])
    with ScriptedServer(lambda request: SUBMIT if turn(request) else bash(next(answers))) as server:
        agents = ["--model=m", f"--base-url={server.base_url}", "--critic=none", "--trials=2", "--repeats=1"]
        done = cli("run", task, "--out", out, *flags, *agents)
    assert [(row["outcome"], row["reason"]) for row in rows(out)] == [
        ("resolved", None),
        ("unresolved", "tests_failed"),
    ], done.stdout + done.stderr
    assert "no proxy" in server.requests[1].messages[-1].text
    right, wrong = ((out / row["folder"] / "claim-1.log").read_text() for row in rows(out))
    assert "Setting up curl" in right and " passed" in right and " failed" in wrong
    lacking = "GET https://index.example/simple/left-pad/"
    assert [row["unrecorded"] for row in rows(out)] == [[], [lacking]]
    assert lacking in " ".join(cli("report", out).stdout.split())
    assert lacking in (out / "report.html").read_text()
