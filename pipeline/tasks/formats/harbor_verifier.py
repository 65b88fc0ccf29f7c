"""A Harbor task's separate verifier: what its sandbox is made from, and which files it gets."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from probe_resume.graders.answer_key import Artifact, HarborVerifier, SeparateVerifier
from probe_resume.graders.harbor.artifacts import ARTIFACTS
from probe_resume.pipeline.environments.spec import image_from
from probe_resume.pipeline.tasks.formats.harbor_config import HarborConfig

_FROM = re.compile(rb"^([ \t]*FROM[ \t]+(?:--\S+[ \t]+)*)(\w[\w./:@-]*)(?=\s|$)", re.I | re.M)
_STAGE = re.compile(rb"^[ \t]*FROM[ \t].*[ \t]AS[ \t]+(\S+)", re.I | re.M)
_NO_EFFECT = re.compile(r"\s*(?:#.*|(?:CMD|ENTRYPOINT|LABEL)\s[^\\]*)?", re.I)
_PLAIN_WORD = re.compile(r"[\w./:@+][\w./:@+-]*")


def separate_verifier(folder: Path, config: HarborConfig, tests: Mapping[str, bytes]) -> SeparateVerifier:
    """Harbor takes the verifier's own image, or else tests/Dockerfile, or else the agent's environment."""
    own = config.verifier.environment
    stated = own or config.environment
    patches = [x.source for x in config.artifacts if x.source.endswith((".patch", ".diff"))]
    verifier = SeparateVerifier(
        made_from="task",
        copies={f"/tests/{name}": name for name in tests},
        workdir=stated.workdir,
        env=stated.variables(),
        memory_mb=stated.memory_mb,
        disk_mb=stated.storage_mb,
        artifacts=tuple(_artifacts(config)),
        patch=posixpath.normpath(patches[0]) if len(patches) == 1 else None,
    )
    if own and own.docker_image:
        image, copies = image_from(folder, own.docker_image), dict[str, str]()
    elif "Dockerfile" not in tests:
        return verifier
    elif found := _image_and_copies(tests):
        image, copies = found
    else:
        return verifier.model_copy(update={"made_from": "Dockerfile", "copies": {}})
    return verifier.model_copy(update={"made_from": "image", "image": image, "copies": copies})


def with_images_renamed(key: HarborVerifier, rename: Callable[[str], str]) -> HarborVerifier:
    """The verifier's image, or those that its Dockerfile starts from."""
    verifier = key.separate
    if verifier and verifier.image:
        return key.model_copy(
            update={"separate": verifier.model_copy(update={"image": rename(verifier.image)})}
        )
    if not verifier or verifier.made_from != "Dockerfile":
        return key
    dockerfile = key.tests["Dockerfile"]
    no_images = {b"scratch", *_STAGE.findall(dockerfile.lower())}

    def renamed(line: re.Match[bytes]) -> bytes:
        return line[0] if line[2].lower() in no_images else line[1] + rename(line[2].decode()).encode()

    return key.model_copy(update={"tests": key.tests | {"Dockerfile": _FROM.sub(renamed, dockerfile)}})


def _artifacts(config: HarborConfig) -> Iterator[Artifact]:
    """/logs/artifacts goes unasked. Of entries that Harbor would store in one place, it takes the first."""
    entries = [
        (x.destination or x.source, Artifact(source=x.source, exclude=x.exclude)) for x in config.artifacts
    ]
    if not any(each.source.rstrip("/") == ARTIFACTS for each in config.artifacts):
        entries.insert(0, (ARTIFACTS, Artifact(source=ARTIFACTS)))
    taken: list[PurePosixPath] = []
    for stored_as, artifact in entries:
        place = PurePosixPath(stored_as.lstrip("/"))
        if not any(place.is_relative_to(other) or other.is_relative_to(place) for other in taken):
            taken.append(place)
            yield artifact


def _image_and_copies(tests: Mapping[str, bytes]) -> tuple[str, dict[str, str]] | None:
    """Of a Dockerfile that only copies files into an image, as DeepSWE's do. It needs no build or engine."""
    text = tests["Dockerfile"].decode("utf-8-sig", errors="replace")
    lines = [line.split() for line in text.splitlines() if not _NO_EFFECT.fullmatch(line)]
    if ".dockerignore" in tests or not all(_PLAIN_WORD.fullmatch(word) for line in lines for word in line):
        return None
    image, copies = None, {}
    for instruction, *words in lines:
        match instruction.upper(), words:
            case "FROM", [name] if not image:
                image = name
            # Without a final slash, only the image could tell a file's new name from a folder's.
            case "COPY", [name, place] if name in tests and place.startswith("/"):
                if place.endswith("/"):
                    place += posixpath.basename(name)
                elif posixpath.basename(place) != posixpath.basename(name):
                    return None
                copies[posixpath.normpath(place)] = name
            case "RUN", ["chmod", "+x", *places] if copies.keys() >= set(places):
                pass  # every copy can be run
            case _:
                return None
    return (image, copies) if image else None
