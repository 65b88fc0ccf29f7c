"""What an image says about itself, and what a source hands over for unpacking."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated

from pydantic import AliasPath, BaseModel, Field

Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]


class ImageConfig(BaseModel, frozen=True, validate_by_name=True):
    """The parts of an OCI configuration that count. The entry point and the user do not."""

    architecture: str
    layers: tuple[Digest, ...] = Field(validation_alias=AliasPath("rootfs", "diff_ids"))  # of the plain tars
    env: tuple[str, ...] | None = Field(None, validation_alias=AliasPath("config", "Env"))
    workdir: str | None = Field(None, validation_alias=AliasPath("config", "WorkingDir"))


def variables_in(env: Iterable[str] | None) -> dict[str, str]:
    """From an image's `Env`, which lists NAME=value."""
    return {name: value for name, _, value in (pair.partition("=") for pair in env or ()) if name}


@dataclass(frozen=True)
class Delivery:
    config: ImageConfig
    # By position, from any thread. The tar may be compressed.
    open_layer: Callable[[int], AbstractContextManager[IO[bytes]]]
    blobs: Mapping[str, int]  # the size of each download that holds a layer, by its digest
    left_out: Collection[int] = ()  # the positions of the layers that were not wanted


class Source(ABC):
    """Where an image can be had."""

    registry: str | None = None  # whose pull limit applies

    def version(self) -> str | None:
        """Changes when the image behind the name does. With None, whatever is cached is used."""
        return None

    def obstacle(self) -> str | None:
        """Why it cannot be delivered on this machine, with the remedy."""
        return None

    @abstractmethod
    def deliver(self, scratch: Path, unwanted: Mapping[str, int]) -> AbstractContextManager[Delivery]:
        """`unwanted` are blobs of earlier deliveries, which need not be downloaded again."""
