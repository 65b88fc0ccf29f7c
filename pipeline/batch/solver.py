"""Who solves the tasks of a run, and within what limits."""

from collections.abc import Sequence

from probe_resume.pipeline.agents.choose_actor import agent_content
from probe_resume.pipeline.agents.models.address import address_of, api_of
from probe_resume.pipeline.agents.models.preflight import preflight
from probe_resume.pipeline.agents.models.settings import ModelSettings
from probe_resume.pipeline.agents.prompts import prompts_digest
from probe_resume.pipeline.agents.settings import AgentSettings
from probe_resume.pipeline.batch.job import DEFAULT_TIME_LIMIT, Solver
from probe_resume.pipeline.batch.options import RunOptions
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.paths import user_path
from probe_resume.pipeline.strategies.solve import check_settings
from probe_resume.pipeline.tasks.task import Task


def solver_of(options: RunOptions, tasks: Sequence[Task], scripted: bool) -> Solver:
    """With every default spelled out, so that two ways to say one thing make one manifest."""
    actor, critic = _models(options)
    chosen = options.model_dump(
        include=AgentSettings.model_fields.keys() - {"critic_model"}, exclude_none=True
    )
    if options.agent and (agent_file := user_path(options.agent)).is_file():
        chosen["agent"] = str(agent_file.absolute())
    search = AgentSettings(actor_model=actor, critic_model=critic, **chosen)
    check_settings(search)
    own_limits = any(task.time_limit for task in tasks)
    return Solver(
        search=search.model_copy(update={"critic": search.access}),
        time_limit=options.time_limit or (None if own_limits else DEFAULT_TIME_LIMIT),
        max_trial_cost=options.max_trial_cost,
        prompts=prompts_digest(),
        agent_content=agent_content(search.agent) if search.agent else None,
        scripted=scripted,
    )


def check_models(solver: Solver, capped: bool) -> None:
    for settings in solver.models.values():
        preflight(settings, need_price=capped or solver.max_trial_cost is not None)


def _models(options: RunOptions) -> tuple[ModelSettings, ModelSettings]:
    waits = {"reply_timeout": options.reply_timeout, "patience": options.patience}
    actor = _model(
        name=options.model,
        base_url=options.base_url,
        api=options.api,
        key_variable=options.key_variable,
        price=options.price,
        options=options.request,
        **waits,
    )
    same_endpoint = options.critic_base_url in (None, actor.base_url)
    same_model = same_endpoint and options.critic_model in (None, actor.name)
    critic = _model(
        name=options.critic_model or actor.name,
        base_url=options.critic_base_url or actor.base_url,
        api=options.critic_api or (actor.api if same_endpoint else None),
        key_variable=options.critic_key_variable or (actor.key_variable if same_endpoint else None),
        price=options.critic_price or (actor.price if same_model else None),
        options=actor.options if options.critic_request is None and same_model else options.critic_request,
        **waits,
    )
    return actor, critic


def _model(**fields: object) -> ModelSettings:
    model = ModelSettings.model_validate({name: value for name, value in fields.items() if value is not None})
    url = address_of(model).url
    # Both go into the manifest, also where no preflight comes first, as on a cluster.
    if not model.key_variable.isidentifier() or set(url) & set("@?#"):
        raise InputError(
            "The endpoint's URL cannot hold a password, query or fragment, and the key variable must be "
            "the name of an environment variable, not the key."
        )
    return model.model_copy(update={"base_url": url, "api": api_of(model)})
