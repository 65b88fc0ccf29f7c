"""The grader for each kind of answer key."""

from probe_resume.graders.answer_key import AnswerKey, HarborVerifier, ListedTests, ProTests, Unsupported
from probe_resume.graders.grader import Grader
from probe_resume.graders.harbor import HarborGrader
from probe_resume.graders.listed import ListedGrader
from probe_resume.graders.pro import ProGrader
from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.sandbox.interface import Snapshot


def grader_for(key: AnswerKey, base: Snapshot, initial: Snapshot, timeout: float) -> Grader:
    """Raises Ungradable where the key alone shows that nothing can be graded."""
    match key:
        case Unsupported():
            raise Ungradable(key.reason, key.detail)
        case ListedTests():
            return ListedGrader(key, base, initial, timeout)
        case ProTests():
            return ProGrader(key, base, initial, timeout)
        case HarborVerifier():
            return HarborGrader(key, base, initial, timeout)
