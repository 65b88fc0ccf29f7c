"""Applying patches, with git as the oracle."""

import difflib
import os
import re
import subprocess

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from probe_resume.graders.patches.apply import apply_patch
from probe_resume.graders.patches.repair import BadPatch
from probe_resume.pipeline.sandbox.interface import Entry
from support.stored import Stored

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)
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
    "counts too high": lambda patch: re.sub(rb"(?m)^@@ -(\d+)\S* \+(\d+)\S*", rb"@@ -\1,40 +\2,41", patch),
    "counts too low": lambda patch: re.sub(rb"(?m)^@@ -(\d+)\S* \+(\d+)\S*", rb"@@ -\1,1 +\2,1", patch),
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
        with pytest.raises(BadPatch, match=r"does not match|changes nothing"):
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
        ("end stripped", ("added the final newline", "recounted a hunk")),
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


def test_context_that_lost_its_trailing_spaces_matches_and_keeps_them():
    patch = diff(b"a \t\nb \nc\n", b"a \t\nd\nc\n")
    assert patched(re.sub(rb"(?m)[ \t]+$", b"", patch), b"a \t\nb \nc\n") == b"a \t\nd\nc\n"


def test_a_hunk_that_the_file_has_is_known_without_its_trailing_spaces():
    old = file([b"a ", b"b", *[b"x"] * 8, b"c"])
    new = old.replace(b"b", b"d").replace(b"c", b"e")
    assert patched(diff(old, new).replace(b"a \n", b"a\n"), old.replace(b"b", b"d")) == new


FIX = b"--- a/f\n+++ b/f\n@@ -1,2 +1,2 @@\n a\n-b\n+c\n"
TREE = {"f": b"a\nb\n", "c/f": b"a\nb\n", "a/f": b"a\nb\n", "tox.ini": b"[x]\npytest -rA\n", "png": b"\0"}
TOX = b"--- a/tox.ini\n+++ b/tox.ini\n"
FIXED = {"f": b"a\nc\n"}


def changes(patch):
    before = Stored(TREE | dict.fromkeys("ac", Entry(kind="folder")))
    files = apply_patch(patch, before).files
    return {x[len("/testbed/") :]: y and y.data for x, y in files.items() if y != before.entries.get(x)}


@pytest.mark.parametrize(
    ("patch", "expected"),
    [
        (FIX + TOX + b"@@ -1,2 +1,2 @@\n [x]\n-pytest\n+pytest -rA\n", FIXED),
        (TOX + b"@@ -1 +1,2 @@\n [x]\n+pytest -rA\n" + FIX, FIXED),
        (FIX + b"--- /dev/null\n+++ b/tox.ini\n@@ -0,0 +1,2 @@\n+[x]\n+pytest -rA\n", FIXED),
        (FIX + b"--- a/gone\n+++ /dev/null\n@@ -1 +0,0 @@\n-x\n", FIXED),
        (FIX + b"\nWhat changed:\n- b is c\n", FIXED),
        (FIX + b"\n- b is c\n", FIXED),
        (b"Subject: fix\n---\n f | 2 +-\n\n" + FIX + b"-- \n2.39.5\n", FIXED),
        (FIX.replace(b",2", b",3") + FIX.replace(b"/f", b"/c/f"), FIXED | {"c/f": b"a\nc\n"}),
        (FIX + FIX.replace(b"-b\n+c", b"-c\n+d").rstrip(), {"f": b"a\nd\n"}),
        (FIX.replace(b"a/f", b"c/f").replace(b"b/f", b"c/f"), {"c/f": b"a\nc\n"}),
        (FIX.replace(b"b/f", b"a/f"), {"a/f": b"a\nc\n"}),
        (FIX.replace(b"a/f", b"c/f").replace(b"b/f", b"w/f"), FIXED),
        (FIX.replace(b"a/f", b"f.orig").replace(b"b/f", b"f"), FIXED),
        (b"--- /dev/null\n+++ c/new\n@@ -0,0 +1 @@\n+x\n", {"c/new": b"x\n"}),
        (b"diff --git a/n b/n\n--- /dev/null\n+++ b/n\n@@ -0,0 +1,9 @@\n+x\n", {"n": b"x\n"}),
        (
            b"--- a/f\t2026-05-04 10:00:00 +0000\n"
            b"+++ b/f\t1969-12-31 19:00:00 -0500\n@@ -1,2 +0,0 @@\n-a\n-b\n",
            {"f": None},
        ),
        (b"--- a/f\n+++ b/f\n@@ -1,2 +0,0 @@\n-a\n-b\n", {"f": b""}),
        (
            b"diff --git a/png b/png\ndeleted file mode 100644\nBinary files a/png and /dev/null differ\n",
            {"png": None},
        ),
        (b"diff --git a/png b/png\nindex 1..2 100644\nBinary files a/png and b/png differ\n" + FIX, FIXED),
    ],
)
def test_patches_as_people_publish_them(patch, expected):
    assert changes(patch) == expected


@pytest.mark.parametrize(
    "rest",
    [
        b"@@ ... @@\n-a\n+z\n",
        TOX + b"@@\n-[x]\n+[y]\n",
        TOX + b"-[x]\n+[y]\n",
        TOX + b"@@ -1,2 +1,2 @@\n[x]\n-pytest -rA\n+tox\n",
        b"diff --git a/png b/png\nold mode 100644\nnew mode 100755\n-x\n",
        TOX + b"@@ -1,2 +1 @@\n [x]\n-other\n",  # its context alone is there, but not its change
        TOX + b"@@ -1,2 +1,2 @@\n [y]\n-pytest -rA\n+tox\n",
    ],
)
def test_a_hunk_that_cannot_be_read_or_placed_is_never_skipped(rest):
    with pytest.raises(BadPatch):
        changes(FIX + rest)


def test_no_file_is_read_through_a_link_that_the_patch_makes(tmp_path):
    (tmp_path / "f").write_text("of the host")
    link = b"diff --git a/c b/c\nnew file mode 120000\n--- /dev/null\n+++ b/c\n"
    link += b"@@ -0,0 +1 @@\n+%s\n\\ No newline\n"
    patch = b"--- a/c/f\n+++ /dev/null\n@@ -1,2 +0,0 @@\n-a\n-b\n" + link % bytes(tmp_path)
    assert changes(patch) == {"c": bytes(tmp_path), "c/f": None}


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


def test_a_files_name_cannot_pass_for_a_fault_of_the_machine():
    patch = b"--- a/No space left on device\n+++ b/No space left on device\n@@ -1 +1 @@\n-a\n+b\n"
    with pytest.raises(BadPatch, match="No such file"):
        apply_patch(patch, Stored({}))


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


@pytest.mark.parametrize("work", ["ln -s shop.py .gitmodules", "touch git~1 '.git ' 'a\\.git'"])
def test_a_name_that_git_refuses_does_not_stop_the_diff(grader, state_after, work):
    """Newer versions of git fast-import refuse them."""
    assert b"+++ b/mine" in grader.diff(state_after(grader.initial, f"echo a >mine; {work}"))
