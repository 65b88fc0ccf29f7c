"""Confirms by experiment that the hidden tests need a name or a string that was never stated.

The reference is run with that text misspelt. If the tests still pass, they do not need it. If they fail,
it is misspelt in the tests as well. Only if they then pass is it a private agreement between the two,
rather than something that a library, a standard or the repository dictates.
"""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from probe_resume.graders.answer_key import AnswerKey, HarborVerifier, ListedTests, ProTests
from probe_resume.graders.choose import grader_for
from probe_resume.graders.evidence import was_stopped
from probe_resume.graders.future_tests import checkouts_in
from probe_resume.graders.grader import SHORTEST_TEST_SECONDS, Grader
from probe_resume.pipeline.core.cache import cached
from probe_resume.pipeline.core.errors import HarnessFault, Ungradable
from probe_resume.pipeline.core.plain import digest

MOST_TRIED = 10  # of a task's suspects, since each may take two runs of its tests
_TIMES_THE_REFERENCE = 10
# In source, a message may go on in another literal on the next line.
_SPACE = r"""(?:[\s"'+]|(?<!\w)f(?=["'])|\\s)+"""
_NOT_ADDED = (" ", "-", "@")  # how those lines of a patch start
_log = logging.getLogger(__name__)


def confirmed_unstated(grader: Grader, key: AnswerKey, statement: str, cache: Path) -> tuple[str, ...]:
    """What the hidden tests need and the statement never gives. The grader must be validated."""

    def find(entry: Path) -> None:
        confirmed = _Experiments(grader, key).confirm(grader.unstated(statement))
        entry.write_text(json.dumps(sorted(confirmed)), encoding="utf-8")

    # The reference's grade holds its time, so a task that is validated again is also searched again.
    name = digest("unstated", grader.identity, grader.reference, statement)
    return tuple(json.loads(cached(cache / "validations" / f"{name}.json", find).read_bytes()))


class _Experiments:
    def __init__(self, grader: Grader, key: AnswerKey) -> None:
        assert grader.reference
        self._grader, self._key = grader, key
        patience = max(SHORTEST_TEST_SECONDS, _TIMES_THE_REFERENCE * grader.reference.seconds)
        self._timeout = min(grader.timeout, patience)

    def confirm(self, suspects: Sequence[str]) -> list[str]:
        """Those that the experiment confirms, and those that the reference never spells out in one piece."""
        untestable = [text for text in suspects if _in_reference(self._key, [text]) == self._key]
        testable = [text for text in suspects if text not in untestable]
        if len(testable) > 1 and self._passes(_in_reference(self._key, testable)):
            return untestable  # one run has cleared them all
        names_first = sorted(testable, key=lambda text: not text.isidentifier())
        return [*untestable, *filter(self._is_private_agreement, names_first[:MOST_TRIED])]

    def _is_private_agreement(self, text: str) -> bool:
        renamed = _in_reference(self._key, [text])
        if self._passes(renamed):
            return False
        on_both_sides = _in_tests(renamed, [text])
        if on_both_sides == renamed or _has_tests_in_history(self._key):
            return True  # the tests cannot be changed to match
        return self._passes(on_both_sides)

    def _passes(self, key: AnswerKey) -> bool:
        """Whether the key's reference passes the key's tests."""
        try:
            grader = grader_for(key, self._grader.base, self._grader.initial, self._timeout)
            grader.downloads = self._grader.downloads
            graded = grader.retry_after_fault(grader.run_reference)
            if was_stopped(graded.grade, graded.log):
                graded = grader.retry_after_fault(grader.run_reference)
        except (Ungradable, HarnessFault) as problem:  # a misspelling can break anything, even the runner
            _log.debug("A misspelt reference could not be graded: %s", problem)
            return False
        return graded.grade.resolved


def _has_tests_in_history(key: AnswerKey) -> bool:
    """Whether the hidden tests are checked out of the image's git history, whatever the key holds."""
    if isinstance(key, HarborVerifier):
        script = key.tests.get("test.sh", b"") + b"\n" + key.tests.get("config.json", b"")
        return any(checkouts_in(script.decode(errors="replace")))
    return isinstance(key, ProTests) and any(checkouts_in(key.checkout_command))


def _in_reference(key: AnswerKey, texts: Sequence[str]) -> AnswerKey:
    """The key with these texts misspelt in its reference."""
    if isinstance(key, HarborVerifier):
        solution = {name: _in_file(data, texts) for name, data in key.solution.items()}
        return key.model_copy(update={"solution": solution})
    return key.model_copy(update={"reference_patch": _in_file(key.reference_patch, texts)})


def _in_tests(key: AnswerKey, texts: Sequence[str]) -> AnswerKey:
    """The key with these texts misspelt in its tests, and in the ids that quote them."""
    if isinstance(key, HarborVerifier):
        tests = {name: _in_file(data, texts) for name, data in key.tests.items()}
        return key.model_copy(update={"tests": tests})
    assert isinstance(key, ListedTests | ProTests)
    changes = {
        "test_patch": _in_file(key.test_patch, texts),
        "fail_to_pass": tuple(misspelt(test, texts) for test in key.fail_to_pass),
        "pass_to_pass": tuple(misspelt(test, texts) for test in key.pass_to_pass),
    }
    return key.model_copy(update=changes)


def _in_file(data: bytes, texts: Sequence[str]) -> bytes:
    return misspelt(data.decode(errors="surrogateescape"), texts).encode(errors="surrogateescape")


def misspelt(source: str, texts: Sequence[str]) -> str:
    """`source` with one character changed wherever one of `texts` stands. In a patch, only in new lines.

    Every length stays the same, so a patch still applies and a table keeps its columns.
    """
    is_patch = "\n@@ " in source
    characters = list(source)
    for text in texts:
        for match in _pattern(text).finditer(source):
            at = match.start("changed")
            line_start = source.rfind("\n", 0, at) + 1
            if not (is_patch and source.startswith(_NOT_ADDED, line_start)):
                characters[at] = _another(source[at])
    return "".join(characters)


def _pattern(text: str) -> re.Pattern[str]:
    """Finds the text as source or a test's pattern spells it. `changed` is the end of its longest word."""
    longest = max(re.finditer(r"[^\W_]+", text), key=lambda word: len(word[0]), default=None)
    if longest is None:
        return re.compile("(?P<changed>(?!))")
    last = longest.end() - 1
    start = r"(?:(?<!\w)|(?<=\\[ntb]))" if re.match(r"\w", text) else ""
    end = r"(?!\w)" if re.search(r"\w$", text) else ""
    before, after = _spelling(text[:last]), _spelling(text[last + 1 :])
    return re.compile(f"{start}{before}(?P<changed>{re.escape(text[last])}){after}{end}")


def _spelling(text: str) -> str:
    parts = []
    for character in re.sub(r"\s+", " ", text):
        if character == " ":
            parts.append(_SPACE)
        elif character in "-_":  # an option and its variable must change together
            parts.append(r"\\?[-_]")
        elif character.isalnum():
            parts.append(character)
        else:
            parts.append(rf"\\{{0,2}}{re.escape(character)}")
    return "".join(parts)


def _another(character: str) -> str:
    if character.isdigit():
        return "7" if character == "1" else "1"
    letter = "x" if character.lower() == "q" else "q"
    return letter.upper() if character.isupper() else letter
