from contextlib import ExitStack

import pytest

from probe_resume.graders.choose import grader_for
from probe_resume.pipeline.environments.spec import BuiltEnvironment, FolderSource
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from support import verdicts
from support.shop import PYTEST, PYTHON
from support.task_rows import write_files


@pytest.fixture(scope="session")
def build(backend, tmp_path_factory):
    with ExitStack() as stack:

        def build(files=verdicts.PROJECT, python=PYTHON, requirements=(PYTEST,), **fields):
            source = FolderSource(folder=write_files(tmp_path_factory.mktemp("project"), files))
            environment = BuiltEnvironment(source=source, python=python, requirements=requirements, **fields)
            return stack.enter_context(prepare(environment, backend))

        yield build


@pytest.fixture(scope="session")
def project(build):
    return build()


@pytest.fixture(scope="session")
def grader_of(project):
    return lambda key, prepared=project, timeout=300: grader_for(
        key, prepared.base, prepared.initial, timeout
    )


@pytest.fixture(scope="session")
def grader(grader_of):
    return grader_of(verdicts.key())


@pytest.fixture(scope="session")
def validated(grader_of, cache):
    grader = grader_of(verdicts.key())
    grader.validate(cache, 1, SandboxSettings())
    return grader


@pytest.fixture
def state_after():
    """The state that an agent leaves by running a script."""
    with ExitStack() as stack:

        def state_after(initial, script):
            with initial.fork() as sandbox:
                done = sandbox.shell.run(
                    f"(\nset -e\nsite=$(echo /opt/venv/lib/*/site-packages)\n{script}\n)", 300
                )
                assert done.exit_code == 0, done.output
                return stack.enter_context(sandbox.snapshot())

        yield state_after
