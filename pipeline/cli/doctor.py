"""The `doctor` command."""

from typer import Exit

from probe_resume.pipeline.cli import options


def doctor(cache: options.Cache = None) -> None:
    """Say which backends work here, by really trying each, and how to get the others."""
    from probe_resume.pipeline.batch.options import BatchOptions
    from probe_resume.pipeline.core.errors import HarnessFault, InputError
    from probe_resume.pipeline.sandbox.backends import BACKENDS, open_backend

    working = 0
    for name in BACKENDS:
        settings = BatchOptions.gather({"backend": name, "cache": cache}).sandbox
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
