"""What an actor finds to work with on an `environment` row."""

import subprocess
import sys
from importlib.resources import files

import pytest

from probe_resume.pipeline.environments.spec import BuiltEnvironment, FolderSource
from probe_resume.pipeline.sandbox.prepare import prepare
from support.shop import PYTEST, PYTHON
from support.task_rows import write_files

PROJECT = {
    "src/till/__init__.py": "class App:\n    run = lambda: print('rang')\nmain = App.run\n",
    "pyproject.toml": '[project.scripts]\none = "till:main"\n[tool.poetry.scripts]\ntwo = "till:App.run"\n',
    "setup.cfg": "[options.entry_points]\nconsole_scripts =\n    three-3 = till:main\n"
    "plugins =\n    no = till:main\n",
    "setup.py": "setup(entry_points={'console_scripts': [\n'four = till:main', #\n'python=till:main']})\n",
}


@pytest.mark.slow
def test_an_actor_has_pip_rg_and_the_projects_commands(any_backend, tmp_path):
    source = FolderSource(folder=write_files(tmp_path, PROJECT))
    environment = BuiltEnvironment(source=source, python=PYTHON, requirements=(PYTEST,))
    command = "rg -l 'class App'; cd /; one; two; three-3; four; command -v no; pip list | grep -c pytest"
    with prepare(environment, any_backend) as prepared, prepared.initial.fork() as sandbox:
        assert sandbox.shell.run(command, 120).output == "src/till/__init__.py\n" + "rang\n" * 4 + "1\n"


@pytest.mark.needs("file")
def test_file_is_borrowed_and_recorded(backend, shop_environment, initial):
    with initial.fork() as sandbox:
        assert "Python script" in sandbox.shell.run("file shop.py", 60).output
    assert {"file", "git", "python"} <= backend.host_programs(shop_environment).keys()


@pytest.mark.needs("rg")
@pytest.mark.parametrize(
    "words",
    [
        "-n rang",
        "-il RANG src",
        "--files -g *.{py,cfg} -g !src",
        "-t py -c till",
        "-S app -n src/till/__init__.py -A1",
        "-F -e App.run -e [options --hidden",
        r"-ow \w+-\d",
        "absent",
    ],
)
def test_the_stand_in_for_ripgrep_answers_as_ripgrep_does(words, tmp_path):
    write_files(
        tmp_path, PROJECT | {".gitignore": "build\n", "build/a.py": "rang", ".hidden": "App.run rang\n"}
    )
    subprocess.run(["git", "init", "-q", "--template="], cwd=tmp_path, check=True)

    def answer(*program):
        done = subprocess.run(
            [*program, *words.split()], cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL
        )
        return done.returncode, sorted(done.stdout.splitlines())

    assert answer(sys.executable, "-I", files("probe_resume.pipeline.environments") / "rg.py") == answer("rg")
