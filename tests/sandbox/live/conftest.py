import os

import pytest

from probe_resume.pipeline.sandbox.backends import open_backend
from probe_resume.pipeline.sandbox.prepare import prepare
from support.live import out


@pytest.fixture(scope="session")
def start(live_settings, shop_environment):
    with open_backend(live_settings) as backend, prepare(shop_environment, backend) as prepared:
        # Tests here kill and overwrite without care, so none may start unless even a restored fork is apart.
        with prepared.initial.fork() as sandbox, sandbox.snapshot() as snapshot, snapshot.fork() as fork:
            for kind in ("pid", "mnt", "net"):
                link = f"/proc/self/ns/{kind}"
                assert out(fork, f"readlink {link}").strip() != os.readlink(link)
            out(fork, f"test ! -e '{__file__}'")
        yield prepared.initial


@pytest.fixture
def sandbox(start):
    with start.fork() as sandbox:
        yield sandbox
