"""What a task's initial state is made from."""

from pathlib import Path

from probe_resume.pipeline.core.plain import Plain

ARCHIVE_PREFIXES = ("docker-archive:", "oci-archive:", "oci:")


class SdistSource(Plain):
    sdist: str  # name==version
    sha256: str


class GitSource(Plain):
    git: str  # a URL or an absolute path
    commit: str


class FolderSource(Plain):
    folder: Path  # absolute
    withheld: tuple[str, ...] = ()  # files in it that hold answers, by relative path


Source = SdistSource | GitSource | FolderSource


class BuiltEnvironment(Plain):
    """A row's `environment`: source, a Python and requirements, assembled by us."""

    source: Source
    python: str
    requirements: tuple[str, ...] = ()
    env: dict[str, str] = {}
    install: str | None = None

    @property
    def workdir(self) -> str:
        return "/testbed"


class ImageEnvironment(Plain):
    """A container image, by reference or as a folder with a Dockerfile."""

    image: str | None = None
    build_context: Path | None = None
    workdir: str | None = None  # None: the image's own
    env: dict[str, str] = {}
    shell_setup: str = ""  # run in every new shell, such as `conda activate testbed`
    source: GitSource | None = None  # laid over the work folder, for an image that holds only tools
    start_script: str = ""  # run once to put the repository at its start, before history is pruned
    prune_history: bool = True  # off where the git history is itself the task


Environment = BuiltEnvironment | ImageEnvironment


def local_folder(environment: Environment) -> Path | None:
    """The host folder whose files go into the environment."""
    if isinstance(environment, ImageEnvironment):
        return environment.build_context
    return environment.source.folder if isinstance(environment.source, FolderSource) else None


def image_from(folder: Path, image: str) -> str:
    """The same reference, with an archive's relative path started at `folder`."""
    kind, _, rest = image.partition(":")
    return f"{kind}:{folder.absolute() / rest}" if image.startswith(ARCHIVE_PREFIXES) else image
