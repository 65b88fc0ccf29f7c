"""The `clean` command."""

from typing import Annotated

from typer import Option

from probe_resume.pipeline.cli import options


def clean(
    cache: options.Cache = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what is there.")] = False,
) -> None:
    """Show and free the cache. Run folders are never touched."""
    from probe_resume.pipeline.batch.cleaning import cache_parts
    from probe_resume.pipeline.batch.options import BatchOptions

    settings = BatchOptions.gather({"cache": cache}).sandbox
    with cache_parts(settings, to_free=not dry_run) as parts:
        for part in parts:
            print(f"{part.size / 2**20:>10,.1f} MB  {part.name}")
            if not dry_run:
                part.free()
    total = sum(part.size for part in parts) / 2**20
    print(f"{total:>10,.1f} MB  {'in' if dry_run else 'freed from'} {settings.cache}")
