"""Batch-evaluate code agents with a critic that probes disposable forks."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from probe_resume.pipeline.agents.actors.interface import Actor, GaveUp
    from probe_resume.pipeline.agents.critics.interface import Critic, Verdict
    from probe_resume.pipeline.agents.models.interface import (
        ContextOverflow,
        Message,
        ModelClient,
        ProviderError,
        Reply,
        Tokens,
        Tool,
        ToolCall,
    )
    from probe_resume.pipeline.agents.models.settings import ModelSettings
    from probe_resume.pipeline.agents.user_code.job import Job
    from probe_resume.pipeline.api import (
        OpenTask,
        grade,
        load,
        open_task,
        read_rows,
        regrade,
        report,
        review,
        run,
        validate,
    )
    from probe_resume.pipeline.batch.batch import Batch
    from probe_resume.pipeline.core.errors import HarnessFault, InputError, Ungradable
    from probe_resume.pipeline.core.records import Grade, Requirement, Result
    from probe_resume.pipeline.environments.spec import BuiltEnvironment, ImageEnvironment
    from probe_resume.pipeline.runs.results import read_results
    from probe_resume.pipeline.sandbox.interface import (
        Backend,
        CommandResult,
        Entry,
        Sandbox,
        Shell,
        Snapshot,
        TooLarge,
        Wrecked,
    )
    from probe_resume.pipeline.sandbox.settings import SandboxSettings
    from probe_resume.pipeline.strategies.search import Claim, Search
    from probe_resume.pipeline.tasks.task import Task

__version__ = "0.2.0"
__all__ = [
    "Actor",
    "Backend",
    "Batch",
    "BuiltEnvironment",
    "Claim",
    "CommandResult",
    "ContextOverflow",
    "Critic",
    "Entry",
    "GaveUp",
    "Grade",
    "HarnessFault",
    "ImageEnvironment",
    "InputError",
    "Job",
    "Message",
    "ModelClient",
    "ModelSettings",
    "OpenTask",
    "ProviderError",
    "Reply",
    "Requirement",
    "Result",
    "Sandbox",
    "SandboxSettings",
    "Search",
    "Shell",
    "Snapshot",
    "Task",
    "Tokens",
    "TooLarge",
    "Tool",
    "ToolCall",
    "Ungradable",
    "Verdict",
    "Wrecked",
    "grade",
    "load",
    "open_task",
    "read_results",
    "read_rows",
    "regrade",
    "report",
    "review",
    "run",
    "validate",
]

# Imported on first use, so that the command starts at once.
_HOMES = {
    "agents.actors.interface": ("Actor", "GaveUp"),
    "agents.critics.interface": ("Critic", "Verdict"),
    "agents.models.interface": (
        "ContextOverflow",
        "Message",
        "ModelClient",
        "ProviderError",
        "Reply",
        "Tokens",
        "Tool",
        "ToolCall",
    ),
    "agents.models.settings": ("ModelSettings",),
    "agents.user_code.job": ("Job",),
    "api": (
        "OpenTask",
        "grade",
        "load",
        "open_task",
        "read_rows",
        "regrade",
        "report",
        "review",
        "run",
        "validate",
    ),
    "batch.batch": ("Batch",),
    "runs.results": ("read_results",),
    "core.errors": ("HarnessFault", "InputError", "Ungradable"),
    "core.records": ("Grade", "Requirement", "Result"),
    "strategies.search": ("Claim", "Search"),
    "tasks.task": ("Task",),
    "sandbox.interface": (
        "Backend",
        "CommandResult",
        "Entry",
        "Sandbox",
        "Shell",
        "Snapshot",
        "TooLarge",
        "Wrecked",
    ),
    "sandbox.settings": ("SandboxSettings",),
    "environments.spec": ("BuiltEnvironment", "ImageEnvironment"),
}

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.pipeline.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
