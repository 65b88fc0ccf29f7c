"""The half of a task row that agents may know about."""

from probe_resume.pipeline.core.plain import Plain
from probe_resume.pipeline.environments.spec import Environment
from probe_resume.pipeline.sandbox.network.policy import DeclaredNetwork


class Task(Plain):
    instance_id: str
    statement: str
    tier: str  # easy, medium, hard or untiered, unless a manifest names others
    environment: Environment
    time_limit: float | None = None  # the task's own, in seconds
    may_need_services: bool = False  # its verifier may talk to a process that the agent left running
    memory_mb: int | None = None  # the task's own limits for a sandbox
    disk_mb: int | None = None
    network: DeclaredNetwork = DeclaredNetwork()  # what it gets is up to --network
    repo: str | None = None  # such as django/django
    labels: dict[str, str] = {}  # short metadata to group results by, and nothing of the answer
