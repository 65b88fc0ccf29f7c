"""prompts/: the templates that a run's agents were given. The manifest holds their hash."""

from collections.abc import Mapping
from pathlib import Path

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.files import write_whole
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.text import read_text
from probe_resume.pipeline.runs.trial_folder import is_stored

Templates = Mapping[str, str]  # by file name
PROMPTS = "prompts"
SUFFIX = ".jinja"
MAX_TEMPLATE_BYTES = 2**20


def prompts_digest(templates: Templates) -> str:
    return digest(sorted(templates.items()))


def read_template(file: Path) -> str:
    return read_text(file, MAX_TEMPLATE_BYTES).replace("\r\n", "\n").replace("\r", "\n")


def stored_prompts(run: Path) -> Templates:
    files = () if (run / PROMPTS).is_symlink() else (run / PROMPTS).glob(f"[!.]*{SUFFIX}")
    return {file.name: read_template(file) for file in files if is_stored(file)}


def store_prompts(run: Path, templates: Templates, earlier: str | None) -> None:
    """Replaces only those whose hash is `earlier`. Any others are someone's work."""
    folder, stored = run / PROMPTS, stored_prompts(run)
    changed = sorted(name for name, text in stored.items() if templates.get(name) != text)
    if folder.is_symlink() or (changed and prompts_digest(stored) != earlier):
        raise InputError(
            f"{folder} is where a run keeps its prompts, and it holds others. Move it away, "
            "and to use its templates in a new run, name it with --prompts."
        )
    folder.mkdir(exist_ok=True)
    for name in changed:
        (folder / name).unlink()
    for name, text in templates.items():
        if stored.get(name) != text:
            write_whole(folder / name, text.encode())
