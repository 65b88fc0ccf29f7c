"""The search of a prepared state for the answer."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pyarrow
import pytest

from probe_resume.pipeline.environments import archives
from probe_resume.pipeline.environments.line_index import Contents, LineIndex, Place, lines_of
from probe_resume.pipeline.sandbox.interface import Snapshot
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.tasks.leaks import find_leaks
from probe_resume.pipeline.tasks.load import load_tasks
from support.lookalike_files import HIDDEN_TEST, REFERENCE
from support.lookalikes import FORMATS
from support.shop import BROKEN, MENDED, shop_row, write_tasks
from support.task_rows import write_files, write_rows

FIX = REFERENCE.encode()


def tar(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def zipped(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return packed.getvalue()


def deb(data):
    members = {"debian-binary": b"2.0\n", "control.tar.xz": b"odd", "data.tar.xz": data}
    return b"!<arch>\n" + b"".join(
        f"{name:48}{len(x):<10}`\n".encode() + x + b"\n" * (len(x) % 2) for name, x in members.items()
    )


RELEASE = tar({"lib/shop.py": FIX})
PACKED = {
    "conda": zipped({"metadata.json": b"{}", "pkg.tar.zst": pyarrow.compress(RELEASE, "zstd", asbytes=True)}),
    "tar.bz2": bz2.compress(RELEASE),
    "tar.gz": gzip.compress(RELEASE),
    "whl": zipped({"lib/shop.py": FIX}),
    "deb": deb(lzma.compress(RELEASE)),
    "nested": gzip.compress(tar({"a.whl": zipped({"lib/shop.py": FIX.replace(b"\n", b"\r\n")})})),
}


def contents_of(*layers):
    streams = (
        [(x, data if isinstance(data, str) else io.BytesIO(data)) for x, data in y.items()] for y in layers
    )
    return Contents([LineIndex.of(layer) for layer in streams])


@pytest.mark.parametrize("form", PACKED)
def test_lines_are_found_in_archives_of_any_name_and_damage_is_passed_over(form):
    contents = contents_of({"/cut": PACKED[form][:40], "/whole": PACKED[form], "/link": "/whole"})
    assert contents.holding(lines_of(FIX)) == {
        Place(x, "lib/shop.py"): lines_of(FIX) for x in ("/whole", "/link")
    }


def test_a_replaced_file_is_not_found():
    assert not contents_of({"/shop.py": FIX}, {"/shop.py": b""}).holding(lines_of(FIX))


def test_an_archive_bomb_is_read_only_so_far(monkeypatch):
    monkeypatch.setattr(archives, "_MAX_UNPACKED_BYTES", 2**20)
    monkeypatch.setattr(archives, "_PIECE_BYTES", 2**16)
    bomb = io.BytesIO(gzip.compress(tar({"a": b"line\n" * 2**21})))
    assert 0 < sum(len(text) for _, text in archives.texts_in("/bomb", bomb)) < 2**21


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "any_settings"),
    [*((form, "local") for form in FORMATS), ("swebench", "docker"), ("harbor", "live")],
    indirect=["any_settings"],
    scope="session",
)
def test_each_format_is_searched_on_each_backend(lookalikes, form, any_backend, cache):
    loaded = getattr(lookalikes, form)().load()
    planted = {
        "/opt/pkgs/shop-2.conda": PACKED["conda"],
        "/opt/later/shop.py": FIX,
        "/root/test_outputs.py": HIDDEN_TEST.encode(),
        "/opt/earlier/shop.py": BROKEN.encode(),
        "/opt/deleted/shop.py": FIX,
    }
    octal = {path: "".join(f"\\{byte:03o}" for byte in data) for path, data in planted.items()}
    script = "\n".join(f"mkdir -p $(dirname {path}); printf '{text}' >{path}" for path, text in octal.items())
    with (
        prepare(loaded.task.environment, any_backend) as states,
        any_backend.derive(states.initial, script, 60) as below,
        any_backend.derive(below, "rm -r /opt/deleted", 60) as state,
    ):
        found = find_leaks(loaded.key, loaded.task.statement, state, cache)
    assert {leak.remove for leak in found} == set(list(planted)[:3])


def test_a_backend_with_no_layers_is_read_through_its_files(initial):
    ((_, files),) = Snapshot.stored_layers(initial)
    assert next(content.read() for path, content in files() if path == "/testbed/shop.py") == BROKEN.encode()
