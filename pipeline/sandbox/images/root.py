"""From a task's image to the layers and the launch of a sandbox."""

import os
import posixpath
import stat

from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.environments.spec import ImageEnvironment
from probe_resume.pipeline.sandbox.images.catalogue import Catalogue
from probe_resume.pipeline.sandbox.images.source import Source, variables_in
from probe_resume.pipeline.sandbox.images.unpacked import ImageInUse
from probe_resume.pipeline.sandbox.interface import Entry
from probe_resume.pipeline.sandbox.layers.editing import write_layer
from probe_resume.pipeline.sandbox.layers.recipes import Root
from probe_resume.pipeline.sandbox.layers.stack import LayerStack
from probe_resume.pipeline.sandbox.shell.launch import Launch

_MAX_LINKS = 40
_FOLDER = Entry(mode=0o755, kind="folder")
# An engine provides these when a container starts, so images come without them.
_RUNTIME_FILES = {
    "/etc/hosts": Entry(b"127.0.0.1 localhost sandbox\n::1 localhost ip6-localhost\n"),
    "/etc/hostname": Entry(b"sandbox\n"),
    "/etc/resolv.conf": Entry(),
    "/etc/mtab": Entry(b"/proc/mounts", kind="link"),
    **dict.fromkeys(("/dev", "/proc", "/sys"), _FOLDER),
}


def unpack_image(
    environment: ImageEnvironment, image: ImageInUse, source: Source, catalogue: Catalogue, owner: int | None
) -> Root:
    config = catalogue.get(image, source)
    layers = catalogue.layers(config)
    stack = LayerStack(layers) if layers else None
    if not (stack and stack.find(_real_path(stack, "/bin/bash"))):
        raise Ungradable("invalid_task", f"{environment.image or environment.build_context} has no /bin/bash")
    # Snapshots follow no link, so the work folder goes by its real name.
    workdir = _real_path(stack, posixpath.join("/", config.workdir or "", environment.workdir or ""))
    files = _RUNTIME_FILES | ({} if stack.find(workdir) else {workdir: _FOLDER})
    top = image.layer(digest(config.layers, files), lambda folder: write_layer(folder, files, stack, owner))
    variables = variables_in(config.env) | environment.env
    launch = Launch(workdir=workdir, env=variables, setup=environment.shell_setup)
    return Root((*layers, top), launch, image)


def _real_path(stack: LayerStack, path: str) -> str:
    """`path` with the image's links followed, as far as it exists."""
    real, ahead, links = "/", path.split("/")[::-1], 0
    while ahead:
        candidate = posixpath.normpath(posixpath.join(real, ahead.pop()))
        node = stack.find(candidate)
        if node and stat.S_ISLNK(node.status.st_mode):
            if (links := links + 1) > _MAX_LINKS:
                raise Ungradable("invalid_task", f"the links to the image's {path} lead round in a circle")
            target = os.readlink(node.host_paths[0])
            real = "/" if target.startswith("/") else real
            ahead += target.split("/")[::-1]
        else:
            real = candidate
    return real
