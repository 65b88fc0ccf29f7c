"""What a task tells of its files before anything is run: where its tests lie, and where its fix does."""

import re
from collections.abc import Callable, Collection
from functools import cache, cached_property
from itertools import takewhile
from posixpath import basename, dirname, join, normpath

from probe_resume.graders.candidate import Candidate, parents
from probe_resume.graders.reset.python_source import checks_in, names_in
from probe_resume.pipeline.sandbox.interface import Files, Snapshot

# Names that a language or a runner keeps for tests.
_TEST_FOLDER = re.compile(r"(?i)tests|test[-_]?(?:data|suite)|__(?:tests|mocks|snapshots|fixtures)__")
_TEST_FILE = re.compile(r".+(?:_test\.go|_(?:spec|test)\.rb|\.(?:test|spec)\.[cm]?[jt]sx?|\.snap)")
# Names that source has too. They count only together with other evidence.
_MAY_HOLD_TESTS = re.compile(
    r"(?i)t|qa|checks|regress\w*|integration|e2e|specs?|(?:unit|\w+[-_])?test(?:s|ing)?"
)
COLLECTED = re.compile(r"(?:tests|test_\w+|\w+_tests?)\.py")

CODE = re.compile(
    r"\.(?:py[ix]?|px[di]|[cm]?[jt]sx?|vue|svelte|go|rs|java|kts?|scala|rb|php|[ch](?:c|pp|xx)?|cs|swift|lua)$"
)
_OF_OTHERS = re.compile(r"/(?:node_modules|site-packages|dist-packages)/")


def looks_like_test(name: str) -> bool:
    """A guess from a path alone, for splitting a commit."""
    *folders, file = name.split("/")
    return bool(
        file == "conftest.py"
        or name == "test.py"
        or _TEST_FILE.fullmatch(file)
        or COLLECTED.fullmatch(file)
        or any(map(_TEST_FOLDER.fullmatch, folders))
        or (folders and folders[0] in ("test", "testing", "spec", "specs", "e2e"))
    )


class Layout:
    def __init__(
        self, initial: Snapshot, hidden: Files, fix: Callable[[], Files], tests: Collection[str] = ()
    ) -> None:
        """`fix` gives what the reference writes, and may be slow. `tests` may name more test files."""
        self.initial, self.hidden, self._fix = initial, hidden, cache(fix)
        self.root = initial.workdir.rstrip("/")
        named = filter(self.is_inside, (normpath(join(initial.workdir, x)) for x in tests if len(x) < 255))
        self.known_tests = {*hidden, *(x for x, entry in initial.read(named) if entry.kind != "folder")}
        self._is_test_folder = cache(self._judge_folder)

    @property
    def fix(self) -> Files:
        return self._fix()

    def is_inside(self, path: str) -> bool:
        return path.startswith(f"{self.root}/") and not _OF_OTHERS.search(path)

    def is_test(self, path: str) -> bool:
        """A known test, or one by a name that is certain."""
        if path in self.known_tests or _TEST_FILE.fullmatch(basename(path)):
            return True
        return any(map(self._is_test_folder, self._folders_above(path)))

    def is_test_folder(self, path: str) -> bool:
        return path in self._homes and self._is_test_folder(path)

    def is_near_fix(self, path: str) -> bool:
        """In a package or folder whose source the reference changes."""
        return not self._fixed_packages.isdisjoint(parents(path))

    def source(self, path: str) -> bytes:
        """As the reference's run has it."""
        return self.sources([path])[path]

    def sources(self, paths: Collection[str]) -> dict[str, bytes]:
        """Some backends read many files as quickly as one."""
        return dict.fromkeys(paths, b"") | {x: entry.data for x, entry in self._solved.read(paths).items()}

    @cached_property
    def fixed_source(self) -> set[str]:
        """The code that the reference changes, without the tests' helpers that it changes too."""
        code = {x for x in self.fix if self.is_inside(x) and CODE.search(x) and not self.is_test(x)}
        words = names_in(self.sources(self.known_tests).values())
        plain = {x for x in code if not (x.endswith(".py") and checks_in(self.source(x)) & words)}
        packages = set(map(self._package, plain)) - {self.root}
        return {x for x in code if x in plain or not plain or self._package(x) in packages}

    @cached_property
    def _solved(self) -> Candidate:
        return Candidate(self.initial, files={**self.fix, **self.hidden})

    @cached_property
    def _fixed_packages(self) -> set[str]:
        return set(map(self._package, self.fixed_source)) - {self.root}

    def _package(self, path: str) -> str:
        """The outermost package around it, or else its folder."""
        packages = takewhile(lambda x: self._solved.read([f"{x}/__init__.py"]), self._folders_above(path))
        return [dirname(path), *packages][-1]

    def _folders_above(self, path: str) -> list[str]:
        return [folder for folder in parents(path) if len(folder) > len(self.root)]

    def _judge_folder(self, folder: str) -> bool:
        is_certain = _TEST_FOLDER.fullmatch(basename(folder)) or folder.endswith("/src/test")
        is_certain = is_certain or folder == f"{self.root}/test"
        if bool(is_certain) == (folder in self._homes):
            return bool(is_certain)
        # With only one of the two signs, it is source if the whole fix lies there.
        code = [x for x in self.fix if self.is_inside(x) and CODE.search(x)]
        return not code or not all(x.startswith(f"{folder}/") for x in code)

    @cached_property
    def _homes(self) -> set[str]:
        """For each known test, the nearest folder that is named for tests."""

        def is_home(folder: str, test: str) -> bool:
            if _TEST_FOLDER.fullmatch(basename(folder)):
                return True
            # Deeper down, a hidden helper may lie in source, as sphinx/testing/util.py does.
            is_named = "test" in basename(folder) and COLLECTED.fullmatch(basename(test))
            at_the_top = dirname(folder) == self.root or folder.endswith("/src/test")
            return bool((at_the_top or is_named) and _MAY_HOLD_TESTS.fullmatch(basename(folder)))

        nearest = (next((x for x in self._folders_above(y) if is_home(x, y)), "") for y in self.known_tests)
        return set(filter(None, nearest))
