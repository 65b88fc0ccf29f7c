"""How the reset decides: by ordered rules, keeping the reason of the one that applied."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, TypeVar

# "test" is put back. With "doubtful", the tests must pass both with the candidate's version and without it.
Role = Literal["test", "doubtful", "project"]
Subject = TypeVar("Subject")


class Decision(NamedTuple):
    role: Role
    reason: str  # stored in grades and shown to users


def decide(
    rules: Iterable[Callable[[str, Subject], Decision | None]], path: str, evidence: Subject
) -> Decision:
    """Decide whether a file belongs to the tests or to the project. The first rule that applies wins."""
    for rule in rules:
        if decision := rule(path, evidence):
            return decision
    return Decision("project", "nothing ties it to the tests")
