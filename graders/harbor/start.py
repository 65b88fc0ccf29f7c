"""The snapshot from which a separate verifier's sandboxes start."""

from pathlib import Path

from probe_resume.graders.answer_key import HarborVerifier
from probe_resume.pipeline.core.scratch import scratch_folder
from probe_resume.pipeline.environments.spec import Environment, ImageEnvironment
from probe_resume.pipeline.sandbox.backends import Backends
from probe_resume.pipeline.sandbox.interface import Snapshot


def verifier_start(key: HarborVerifier, agents: Environment, backends: Backends) -> Snapshot:
    """The separate verifier's image, pulled or built. All of it comes from the key, so a worker can too."""
    verifier = key.separate
    assert verifier
    environment = ImageEnvironment(image=verifier.image, workdir=verifier.workdir, env=verifier.env)
    with scratch_folder() as scratch:
        if verifier.made_from == "task":
            assert isinstance(agents, ImageEnvironment)
            environment = agents.model_copy(update={"workdir": verifier.workdir, "env": verifier.env})
        elif verifier.made_from == "Dockerfile":
            context = Path(scratch, "tests")
            for name, data in key.tests.items():
                (context / name).parent.mkdir(parents=True, exist_ok=True)
                (context / name).write_bytes(data)
                (context / name).chmod(0o755)
            environment = environment.model_copy(update={"build_context": context})
        limits = backends.settings.for_task(verifier.memory_mb, verifier.disk_mb)
        return backends.choose(environment, limits=limits).base(environment)
