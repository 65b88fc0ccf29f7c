"""The grader for each kind of answer key."""

from probe_resume.graders.answer_key import AnswerKey, HarborVerifier, ListedTests, ProTests
from probe_resume.graders.grader import Grader
from probe_resume.graders.harbor.grader import HarborGrader
from probe_resume.graders.harbor.separate import SeparateGrader
from probe_resume.graders.listed import ListedGrader
from probe_resume.graders.pro import ProGrader
from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.sandbox.interface import Snapshot


def grader_for(key: AnswerKey, base: Snapshot, initial: Snapshot, timeout: float | None = None) -> Grader:
    """Make a task's grader. Raises Ungradable where the key alone shows that nothing can be graded.

    `timeout` bounds a run of the tests. With None, the reference's time sets the limit.
    With a separate verifier, `base` is the verifier's own start: see `verifier_start`.
    """
    if isinstance(key, ListedTests):
        return ListedGrader(key, base, initial, timeout)
    if isinstance(key, ProTests):
        return ProGrader(key, base, initial, timeout)
    if isinstance(key, HarborVerifier) and key.separate:
        return SeparateGrader(key, base, initial, timeout)
    if isinstance(key, HarborVerifier):
        return HarborGrader(key, base, initial, timeout)
    raise Ungradable(key.reason, key.detail)
