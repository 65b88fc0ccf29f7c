"""Which critic a trial gets."""

from probe_resume.pipeline.agents.check_critic import CheckCritic
from probe_resume.pipeline.agents.context import TrialContext
from probe_resume.pipeline.agents.critic import ModelCritic
from probe_resume.pipeline.agents.critic_interface import Critic


def choose_critic(context: TrialContext, scored: bool = False) -> Critic | None:
    if context.settings.access == "none":
        return None
    if context.settings.check is not None:
        return CheckCritic(context, context.settings.check)
    return ModelCritic(context, scored)
