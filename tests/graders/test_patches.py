"""Applying patches, with git as the oracle."""

import difflib
import os
import subprocess

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from probe_resume.graders.patches.apply import apply_patch
from probe_resume.graders.patches.parse import BadPatch
from probe_resume.pipeline.sandbox.interface import Entry
from support.stored import Stored

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
texts = st.lists(
    st.sampled_from([b"", b"", b"a", b"b", b"  c", b"-- d", b"++ e", b"\xff", b"@@ f"]), max_size=12
)
DAMAGE = {
    "none": lambda patch: patch,
    "final newline lost": lambda patch: patch.removesuffix(b"\n"),
    "end stripped": bytes.rstrip,
    "blank context emptied": lambda patch: patch.replace(b"\n \n", b"\n\n"),
    "to CRLF": lambda patch: patch.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"),
    "to LF": lambda patch: patch.replace(b"\r\n", b"\n"),
    "fenced": lambda patch: b"Here it is:\n```diff\n" + patch + b"```\n",
}


def file(lines, end=b"\n"):
    return b"".join(line + end for line in lines)


def diff(old, new):
    return b"".join(
        difflib.diff_bytes(difflib.unified_diff, old.splitlines(True), new.splitlines(True), b"a/f", b"b/f")
    )


def patched(patch, old):
    return apply_patch(patch, Stored({"f": old})).files["/testbed/f"].data


@pytest.mark.parametrize("damage", DAMAGE)
@seeded
@given(texts, texts, st.sampled_from([b"\n", b"\r\n"]))
def test_a_patch_damaged_in_transit_gives_the_same_file(damage, old, new, end):
    old, new = file([b"top", *old], end), file([b"top", *new], end)
    assume(old != new)
    assert patched(DAMAGE[damage](diff(old, new)), old) == new


@seeded
@given(st.integers(1, 12), st.data())
def test_a_patch_is_never_reversed_or_put_on_other_context(size, data):
    old = [b"line %d" % number for number in range(size)]
    at = data.draw(st.integers(0, size - 1))
    new = [*old[:at], b"new", *old[at + 1 :]]
    near = data.draw(st.integers(max(0, at - 3), min(size - 1, at + 3)))
    for other in (new, [*old[:near], b" " + old[near], *old[near + 1 :]]):
        with pytest.raises(BadPatch, match="does not match"):
            patched(diff(file(old), file(new)), file(other))
    assert patched(diff(file(old), file(new)), file([b"moved"] * at + old)) == file([b"moved"] * at + new)


@seeded
@given(st.data())
def test_a_mangled_patch_applies_or_is_refused_with_a_reason(data):
    head = b"diff --git a/f b/f\nold mode 100644\nnew mode 100755\n"
    patch = bytearray(
        head + diff(b"a\nb\nc\n", b"a\nd\nc\n") + b'diff --git "a/\\303" "b/\\303"\nnew file mode 120000\n'
    )
    for _ in range(data.draw(st.integers(1, 4))):
        at = data.draw(st.integers(0, len(patch)))
        patch[at : at + data.draw(st.integers(0, 9))] = data.draw(st.binary(max_size=2))
    try:
        files = apply_patch(bytes(patch), Stored({"f": b"a\nb\nc\n"})).files
    except BadPatch as problem:
        assert str(problem)
    else:
        assert all(path == os.path.normpath(path) and path.startswith("/testbed/") for path in files)


@pytest.mark.parametrize(
    ("damage", "repairs"),
    [
        ("none", ()),
        ("end stripped", ("added the final newline", "restored blank context")),
        ("to CRLF", ("converted line ends",)),
    ],
)
def test_repairs_are_recorded(damage, repairs):
    assert apply_patch(DAMAGE[damage](diff(b"a\n\n", b"b\n\n")), Stored({"f": b"a\n\n"})).repairs == repairs


def test_an_emptied_context_line_stands_for_any_blank_line_and_no_other():
    patch = diff(b"a\n  \nb\n", b"a\n  \nc\n").replace(b"\n   \n", b"\n\n")
    assert patched(patch, b"a\n  \nb\n") == b"a\n  \nc\n"
    with pytest.raises(BadPatch, match="does not match"):
        patched(patch, b"a\nx\nb\n")


@pytest.mark.parametrize("options", [(), ("--no-renames",), ("--no-prefix",), ("-U0",)])
def test_every_kind_of_change_that_git_writes(options, tmp_path):
    long, blob = file(b"%d" % number for number in range(40)), bytes(range(256)) * 20
    old = {
        "a b/c d.txt": b"1\n",
        "é.py": b"1",
        "gone": b"1\n",
        "from": long,
        "blob": blob,
        "x b/y": b"",
        "dir": b"1\n",
    }
    new = {
        "a b/c d.txt": b"2\n",
        "é.py": b"2",
        'to \t"ü': long + b"x\n",
        "blob": blob + b"\1",
        "dir/f": b"\0",
        "empty": b"",
    }

    def git(*arguments):
        env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        return subprocess.check_output(["git", *arguments], cwd=tmp_path, env=env)

    def tree(files):
        git("rm", "-rfq", "--ignore-unmatch", ".")
        for name, data in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(data)
        git("add", "--all")
        return git("write-tree").strip()

    git("init", "-q")
    before = Stored(old)
    after = (
        before.entries | apply_patch(git("diff", "--binary", *options, tree(old), tree(new)), before).files
    )
    assert {path: entry for path, entry in after.items() if entry} == Stored(new).entries


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/etc/x", ".git/hooks/x", "a/.GIT/x", "link/x"])
def test_a_path_that_leaves_the_repository_is_refused(name):
    patch = f"--- /dev/null\n+++ b/{name}\n@@ -0,0 +1 @@\n+x\n".encode()
    with pytest.raises(BadPatch, match=r"outside the repository|beyond a symbolic link"):
        apply_patch(patch, Stored({"link": Entry(b"/etc", kind="link")}))


@pytest.mark.parametrize(("patch", "reason"), [(b" \n", "empty_patch"), (b"I fixed it.", "bad_patch")])
def test_an_unusable_patch_is_unresolved(patch, reason, grader):
    grade = grader.grade_patch(patch).grade
    assert (grade.resolved, grade.reason) == (False, reason)


def test_a_states_diff_rebuilds_it(grader, state_after):
    script = r"""printf '\377\0' >'a é'; ln -s shop.py link; chmod +x shop.py; rm setup.cfg
    echo made >.gitignore; touch made; python -m compileall -qf ."""
    state = state_after(grader.initial, script)
    files = apply_patch(grader.diff(state), grader.initial).files
    assert {path.removeprefix("/testbed/") for path in files} == {
        "a é",
        "link",
        "shop.py",
        "setup.cfg",
        ".gitignore",
    }
    made = dict(state.read(files))
    assert all(
        entry is None or (entry.data, entry.kind) == (made[x].data, made[x].kind)
        for x, entry in files.items()
    )
    assert (files["/testbed/setup.cfg"], files["/testbed/shop.py"].mode) == (None, 0o755)
