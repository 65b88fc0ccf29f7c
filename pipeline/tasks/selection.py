"""The options that say how to read a task set, and which of its tasks to keep."""

import difflib
import hashlib
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from string import Formatter
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, PositiveInt, model_validator

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.options import Option, Options
from probe_resume.pipeline.core.paths import user_path
from probe_resume.pipeline.tasks.files import read_ids

_logger = logging.getLogger(__name__)
_TEMPLATE_NAMES = ("image", "path", "name", "tag", "instance_id")  # image_template.py fills them in
_TEMPLATE_FIELDS = ", ".join(f"{{{name}}}" for name in _TEMPLATE_NAMES)


def _as_tuple(given: object) -> object:
    """One name stands for a list of it, and a set or a generator will do."""
    return (given,) if isinstance(given, str) else tuple(given) if isinstance(given, Iterable) else given


def _shard(text: str) -> tuple[int, int]:
    index, _, count = (part.strip() for part in text.partition("/"))
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise ValueError("write I/N with I from 1 to N, such as 1/4")
    return int(index), int(count)


def _checked_template(template: str) -> str:
    if not template.strip():
        raise ValueError("it is empty")
    for _, name, spec, conversion in Formatter().parse(template):
        if name is not None and (name not in _TEMPLATE_NAMES or spec or conversion):
            raise ValueError(f"its fields can be {_TEMPLATE_FIELDS}")
    return template


_Names = Annotated[Sequence[str], BeforeValidator(_as_tuple)]
_Shard = Annotated[str, AfterValidator(lambda text: "{}/{}".format(*_shard(text)))]


class LoadOptions(Options):
    """How TASKS is read."""

    loader: Annotated[
        str, Option("NAME", "What reads TASKS: a format's name, or module:attribute.", "noted")
    ] = "auto"
    image_template: Annotated[
        Annotated[str, AfterValidator(_checked_template)] | None,
        Option("TEMPLATE", f"Another name for each task's image, made of {_TEMPLATE_FIELDS}.", "noted"),
    ] = None


class Selection(Options):
    """Which of its tasks are kept. The options apply in this order."""

    only: Annotated[
        _Names, Option("ID", "Keep this id, a pattern such as 'flask-*', or @FILE; repeatable.", "no")
    ] = ()
    skip: Annotated[_Names, Option("ID", "Leave out this id, pattern or @FILE; repeatable.", "no")] = ()
    tier: Annotated[_Names, Option("TIER", "Keep this tier; repeatable.", "no")] = ()
    repo: Annotated[_Names, Option("REPO", "Keep this OWNER/NAME, NAME or pattern; repeatable.", "no")] = ()
    sample: Annotated[PositiveInt | None, Option("N", "Keep this many, drawn at random.", "no")] = None
    seed: Annotated[int | None, Option("S", "For --sample. Default: 0.", "no")] = None
    limit: Annotated[PositiveInt | None, Option("N", "Keep the first N.", "no")] = None
    shard: Annotated[_Shard | None, Option("I/N", "Keep part I of N, counting from 1.", "no")] = None

    @model_validator(mode="after")
    def _seed_has_a_use(self) -> Self:
        if self.seed is not None and not self.sample:
            raise ValueError("--seed goes with --sample.")
        return self

    @property
    def narrows(self) -> bool:
        return any(getattr(self, name) for name in Selection.model_fields)

    def choose(
        self, source: str, ids: Collection[str], tier_and_repo: Callable[[str], tuple[str, str | None]]
    ) -> list[str]:
        """In the order of `ids`. `tier_and_repo` is asked only where an option needs it."""
        kept = _named(source, "--only", self.only, ids) if self.only else ids
        skipped = _named(source, "--skip", self.skip, ids)
        chosen = [name for name in ids if name in kept and name not in skipped]
        if self.tier or self.repo:
            found = {name: tier_and_repo(name) for name in chosen}
            tiers = _matched(source, "--tier", self.tier, {tier for tier, _ in found.values()})
            repos = _matched(source, "--repo", self.repo, {repo or "" for _, repo in found.values()})
            chosen = [name for name, (tier, repo) in found.items() if tier in tiers and (repo or "") in repos]
        if not (chosen := self._by_count(chosen)):
            raise InputError(f"{source}: the options that choose tasks leave none of its {len(ids):,}.")
        return chosen

    def _by_count(self, ids: list[str]) -> list[str]:
        if self.sample:
            if self.sample > len(ids):
                _logger.warning("--sample %d keeps all %d tasks that there are.", self.sample, len(ids))
            # By hash, so the draw is the same in any order and anywhere, and a larger one holds a smaller.
            drawn = sorted(
                ids, key=lambda name: hashlib.sha256(ascii((self.seed or 0, name)).encode()).digest()
            )
            ids = _in_order(ids, drawn[: self.sample])
        ids = ids[: self.limit]
        if self.shard:
            index, count = _shard(self.shard)
            # Sorted, so that each shard gets its share of a repository.
            ids = _in_order(ids, sorted(ids)[index - 1 :: count])
        return ids


class TaskOptions(LoadOptions, Selection):
    tiers: Annotated[Path | str | None, Option("FILE", "Take tiers and labels from this manifest.", "no")] = (
        None
    )


def suggestion(typed: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(typed[:200], [name for name in known if len(name) <= 200], 1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _named(source: str, flag: str, given: Sequence[str], ids: Collection[str]) -> set[str]:
    """A name that matches nothing is a slip, but one list of tasks to skip may serve several sets."""
    named: set[str] = set()
    for item in given:
        in_file = item.startswith("@") and item not in ids
        if item == "@":
            raise InputError(f"{flag} @ names no file. Is a shell variable unset?")
        matches = {
            name: _matching(name, ids) for name in (read_ids(user_path(item[1:])) if in_file else [item])
        }
        unknown = [name for name, found in matches.items() if not found]
        if unknown and (flag == "--only" or len(unknown) == len(matches)):
            name, where = unknown[0], f"listed in {item[1:]}" if in_file else f"given to {flag}"
            others = f" Nor do {len(unknown) - 1} more of its ids match." if unknown[1:] else ""
            advice = f" Repeat {flag} for each id." if "," in name and not in_file else suggestion(name, ids)
            raise InputError(f"{source}: no task has the id {name!r} {where}.{advice}{others}")
        named.update(*matches.values())
    return named


def _matching(name: str, ids: Collection[str]) -> list[str]:
    if name in ids:
        return [name]
    return [each for each in ids if fnmatchcase(each, name)] if set(name) & set("*?[") else []


def _matched(source: str, flag: str, given: Sequence[str], known: set[str]) -> set[str]:
    """In any case, and a repository also without its owner."""
    matched = set() if given else known
    for item in given:
        forms = ((each, form) for each in known if each for form in (each, each.rpartition("/")[2]))
        found = {
            each for each, form in forms if form == item or fnmatchcase(form.lower(), item.strip().lower())
        }
        if not found and known:
            names = sorted(filter(None, known))
            listed = ", ".join([*names[:12], "..."] if len(names) > 12 else names) or "none"
            raise InputError(f"{source}: no task matches {flag} {item!r}. They have: {listed}.")
        matched |= found
    return matched


def _in_order(ids: list[str], kept: Iterable[str]) -> list[str]:
    wanted = set(kept)
    return [name for name in ids if name in wanted]
