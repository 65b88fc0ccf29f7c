"""The commands that look after this machine's backends and cache: `doctor`, `prepare` and `clean`."""

from typing import Annotated, Any

from typer import Exit, Option

from probe_resume.pipeline.batch.options import PrepareOptions, SandboxOptions
from probe_resume.pipeline.cli import options
from probe_resume.pipeline.cli.options import with_flags
from probe_resume.pipeline.core.errors import HarnessFault, InputError, Ungradable
from probe_resume.pipeline.core.text import count, visible


@with_flags(SandboxOptions, only=["cache"])
def doctor(**flags: Any) -> None:
    """Say which backends work here, by really trying each, and how to get the others."""
    from probe_resume.pipeline.sandbox.backends import open_backend
    from probe_resume.pipeline.sandbox.settings import BACKENDS

    working = 0
    for name in BACKENDS:
        settings = SandboxOptions.gather(flags, backend=name).sandbox
        try:
            open_backend(settings).close()
        except (InputError, HarnessFault) as problem:
            print(f"{name}: unavailable. {problem}")
        else:
            print(f"{name}: works")
            working += 1
    print(f"cache: {settings.cache}")
    if not working:
        raise Exit(1)


@with_flags(PrepareOptions)
def prepare(tasks: options.Tasks, **flags: Any) -> None:
    """Build and cache every environment. After this, only the model needs a network."""
    from probe_resume.pipeline.batch import commands

    chosen = PrepareOptions.gather(flags)
    found = commands.prepare(tasks, chosen)
    problems = {name: problem for name, problem in found.items() if problem}
    for name, problem in problems.items():
        kind = "excluded" if isinstance(problem, Ungradable) else "error"
        print(visible(f"{name}: {kind}: {' '.join(str(problem).split())}"))
    print(visible(f"Prepared {len(found) - len(problems)} of {count(len(found), 'task')} in {chosen.cache}"))
    if not all(isinstance(problem, Ungradable) for problem in problems.values()):
        raise Exit(1)


@with_flags(SandboxOptions, only=["cache"])
def clean(
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what is there.")] = False, **flags: Any
) -> None:
    """Show and free the cache. Run folders are never touched."""
    from probe_resume.pipeline.batch.cleaning import cache_parts

    settings = SandboxOptions.gather(flags).sandbox
    with cache_parts(settings, to_free=not dry_run) as parts:
        for part in parts:
            print(f"{part.size / 2**20:>10,.1f} MB  {part.name}")
            if not dry_run:
                part.free()
    total = sum(part.size for part in parts) / 2**20
    print(f"{total:>10,.1f} MB  {'in' if dry_run else 'freed from'} {settings.cache}")
