"""No actor: the one claim is a patch that was made elsewhere."""

from probe_resume.pipeline.core.text import clip
from probe_resume.pipeline.sandbox.interface import Files
from probe_resume.pipeline.strategies.search import Search

MAX_SHOWN = 40_000  # characters; the critic finds the rest in its fork


def review_patch(patch: str, files: Files, search: Search) -> str:
    """`files` are what `patch` makes."""
    with search.initial.fork(files) as sandbox:
        claim = search.claim(sandbox, search.context.render("prediction", patch=clip(patch, MAX_SHOWN)))
    with search.open_critic() as critic:
        assert critic, "check_settings refuses a review without a critic"
        verdict = search.probe(critic, claim, search.trajectory())
    if verdict is None:
        return "no_verdict"
    return "accepted" if verdict.accept else "rejected"
