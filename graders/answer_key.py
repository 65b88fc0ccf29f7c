"""The half of a task row that no agent may see."""

from typing import Literal

from probe_resume.pipeline.core.errors import ExclusionReason
from probe_resume.pipeline.core.plain import Plain


class ListedTests(Plain):
    """A SWE-bench key: hidden tests as a patch, and the ids that must pass."""

    kind: Literal["listed"] = "listed"
    reference_patch: bytes
    test_patch: bytes
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]
    hints: str = ""
    # Exactly one of these says how to run the tests.
    test_command: str | None = None
    eval_script: str | None = None
    log_parser: str | None = None
    eval_type: Literal["pass_and_fail", "fail_only"] = "pass_and_fail"


class ProTests(Plain):
    """A SWE-bench Pro v1 key: hidden tests in the image's future history, with their own scripts."""

    kind: Literal["pro"] = "pro"
    reference_patch: bytes
    test_patch: bytes
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]
    checkout_command: str  # the last line of before_repo_set_cmd
    selected_tests: tuple[str, ...]
    run_script: bytes
    parser: bytes


class HarborVerifier(Plain):
    """A Harbor key: the tests/ and solution/ folders, by relative path."""

    kind: Literal["harbor"] = "harbor"
    tests: dict[str, bytes]
    solution: dict[str, bytes]
    verifier_env: dict[str, str] = {}
    solution_env: dict[str, str] = {}
    timeout: float | None = None

    @property
    def fixes_repository(self) -> bool:
        """Made from a fix commit, like Pro V2 and Harbor's SWE-bench tasks, with tests in the repository."""
        lists_tests = b'"fail_to_pass"' in self.tests.get("config.json", b"").lower()
        return lists_tests or "test_patch.patch" in self.tests


class Unsupported(Plain):
    """Stands for the key of a task that loading already shows to be ungradable."""

    kind: Literal["unsupported"] = "unsupported"
    reason: ExclusionReason
    detail: str


AnswerKey = ListedTests | ProTests | HarborVerifier | Unsupported
