"""A row's `environment` object."""

import os
import re
from pathlib import Path
from typing import Self

from pydantic import ConfigDict, field_validator, model_validator

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.environments.spec import (
    BuiltEnvironment,
    Environment,
    FolderSource,
    GitSource,
    ImageEnvironment,
    SdistSource,
    Source,
    image_from,
)
from probe_resume.pipeline.tasks.columns import Names, UserData, Word


class _Object(UserData):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: object) -> object:
        return _without_nulls(value)


def _without_nulls(value: object) -> object:
    """Parquet gives every row the keys of all the others, as nulls."""
    return (
        {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value
    )


class _Source(_Object):
    sdist: Word | None = None
    sha256: Word | None = None
    git: Word | None = None
    folder: Word | None = None

    @model_validator(mode="after")
    def _names_one_source(self) -> Self:
        if sum(map(bool, (self.sdist, self.git, self.folder))) != 1:
            raise ValueError("give exactly one of sdist, git and folder")
        if "\0" in f"{self.git}{self.folder}":
            raise ValueError("no path holds a null character")
        if self.sdist and not re.fullmatch(r"[\w.-]+==\S+", self.sdist):
            raise ValueError("write sdist as name==version")
        if self.sdist and not re.fullmatch(r"[0-9a-fA-F]{64}", self.sha256 or ""):
            raise ValueError("an sdist needs its sha256, as 64 hexadecimal digits")
        return self


class EnvironmentColumn(_Object):
    source: _Source
    python: Word | None = None
    image: Word | None = None
    dockerfile: Word | None = None
    requirements: Names = ()
    env: dict[str, str] = {}
    install: str | None = None
    test_command: Word

    _env_without_nulls = field_validator("env", mode="before")(_without_nulls)

    @field_validator("python")
    @classmethod
    def _is_a_version(cls, version: str) -> str:
        if version == "3.1":
            raise ValueError('3.1 looks like 3.10 saved as a number. Write it as the text "3.10"')
        if not re.fullmatch(r"\d+(\.\d+){0,2}", version):
            raise ValueError(f'expected a version such as "3.11", found {version!r}')
        return version

    @model_validator(mode="after")
    def _names_one_base(self) -> Self:
        if sum(map(bool, (self.python, self.image, self.dockerfile))) != 1:
            raise ValueError("give exactly one of python, image and dockerfile")
        if not self.python and (self.requirements or not self.source.git):
            raise ValueError("an image or a dockerfile takes a git source, and no requirements")
        if self.dockerfile and Path(self.dockerfile).name != "Dockerfile":
            raise ValueError("dockerfile must name a file called Dockerfile")
        return self

    def built(self, place: str, folder: Path, base_commit: str | None) -> Environment:
        """Relative paths start at `folder`."""
        source, variables = self._source(place, folder, base_commit), dict(sorted(self.env.items()))
        if self.python:
            return BuiltEnvironment(
                source=source,
                python=self.python,
                requirements=self.requirements,
                env=variables,
                install=self.install or None,
            )
        assert isinstance(source, GitSource)
        return ImageEnvironment(
            image=self.image and image_from(folder, self.image),
            build_context=_local(folder, self.dockerfile).parent if self.dockerfile else None,
            workdir="/testbed",
            env=variables,
            source=source,
            # The image may hold the project at another commit. What git ignores, such as packages, stays.
            start_script=f"git clean -fdq\n{self.install or ''}",
        )

    def _source(self, place: str, folder: Path, base_commit: str | None) -> Source:
        source = self.source
        if source.sdist and source.sha256:
            return SdistSource(sdist=source.sdist, sha256=source.sha256.lower())
        if not source.git:
            return FolderSource(folder=_local(folder, source.folder or ""))
        if not base_commit:
            raise InputError(f"{place}: missing `base_commit`, which a git source is checked out at")
        is_remote = re.match(r"[^/]+:", source.git)  # git's own rule: a colon before any slash
        return GitSource(git=source.git if is_remote else str(_local(folder, source.git)), commit=base_commit)


def _local(folder: Path, path: str) -> Path:
    return Path(os.path.realpath(folder / os.path.expanduser(path)))
