"""The order of trials, and what a plan says before any starts."""

from collections import Counter

import pytest

import probe_resume
from probe_resume.graders.answer_key import Unsupported
from probe_resume.graders.logs import borrowed
from probe_resume.pipeline.batch.schedule import task_order, trial_order
from probe_resume.pipeline.batch.survey import ImagePlan, missing_for_grading
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.environments.spec import ImageEnvironment
from probe_resume.pipeline.sandbox.images.store import Availability
from probe_resume.pipeline.tasks.load import load_tasks
from probe_resume.pipeline.tasks.loaded import LoadedTask
from probe_resume.pipeline.tasks.task import Task
from probe_resume.pipeline.trial.options import GradingOptions
from probe_resume.pipeline.trial.plan import Trial
from support.shop import shop_row, write_tasks


def task(name, image=None, version="1"):
    environment = ImageEnvironment(image=image or name)
    fields = {"repo": name[0], "labels": {"version": version}}
    return Task(instance_id=name, statement="", tier="easy", environment=environment, **fields)


class Surveyed:
    def __init__(self, tasks, fitting, cached=()):
        self.found = {
            x.instance_id: Availability(x.instance_id in cached, x.environment.image) for x in tasks
        }
        self.image_plans = lambda: [ImagePlan("local", len(tasks), 0, {}, 0, 0, 0, 0, 0, fitting, None)]


def test_every_repository_comes_early_and_then_gets_its_share():
    tasks = [task(f"{repo}{n}") for repo, size in (("a", 10), ("b", 80), ("c", 10)) for n in range(size)]
    repos = [name[0] for name in task_order(tasks)]
    assert repos[:3] == ["a", "b", "c"]
    assert Counter(repos[:50]) == {"a": 5, "b": 40, "c": 5}


def test_a_small_cap_keeps_what_shares_layers_together_and_cached_images_go_first():
    tasks = [task(f"{repo}{n}", version=str(n % 2)) for repo in "ab" for n in range(4)] + [
        task("a9", "a0", "0")
    ]
    assert " ".join(task_order(tasks, Surveyed(tasks, 3))) == "a0 a9 a2 b0 b2 b1 b3 a1 a3"
    assert " ".join(task_order(tasks, Surveyed(tasks, 9, {"b3"}))) == "b3 a0 b0 a1 b1 a2 b2 a3 a9"


def test_a_tasks_trials_stay_together_and_those_that_failed_go_last():
    key = Unsupported(reason="invalid_task", detail="")
    loaded = [LoadedTask(task=task(name), key=key) for name in ("a0", "a1", "b0")]
    trials = [Trial(each, GradingOptions(), "m", number) for number in (0, 1) for each in loaded]
    assert [trial.key[0] for trial in trial_order(trials, {"a0"})] == ["b0", "b0", "a1", "a1", "a0", "a0"]


def test_a_plan_says_when_the_cap_is_more_than_the_disk_holds():
    def warns(**sizes):
        plan = ImagePlan("local", 9, 0, {"here": 9}, 0, measured=1, stored=10, fitting=9, free=50, **sizes)
        return "may fill the disk" in " ".join(plan.lines())

    assert [warns(disk=90, cap=100), warns(disk=90, cap=55), warns(disk=40, cap=100)] == [True, False, False]


@pytest.fixture
def no_extra(monkeypatch):
    monkeypatch.setattr(borrowed, "find_spec", lambda _: None)


@pytest.mark.slow
def test_a_dry_run_names_what_is_missing_and_a_run_refuses_it(
    run, tasks, out, server, cache, tmp_path, no_extra
):
    assert run(critic="none", no_validate=True).outcomes.total() == 1
    plan = run(critic="none", no_validate=True, trials=2, dry_run=True).plan
    assert (plan.tasks, plan.trials, plan.finished, plan.cached, plan.missing) == (1, 2, 1, 1, {})

    rare = write_tasks(tmp_path / "rare", shop_row("a"), shop_row("b") | {"log_parser": "parse_log_redis"})
    options = {"model": "m", "base_url": server.base_url, "cache": cache, "backend": "local"}
    asked = len(server.requests)
    plan = probe_resume.run(rare, tmp_path / "new", dry_run=True, max_cost=1, **options).plan
    assert (plan.cached, plan.to_build, plan.missing[borrowed.NEEDS_EXTRA]) == (0, 2, ["b"])
    assert "The price of m" in "\n".join(plan.lines())
    assert not (tmp_path / "new").exists()
    with pytest.raises(InputError, match=r"Missing for 1 task \(b\): .*`swebench` extra"):
        probe_resume.run(rare, tmp_path / "new", **options)
    assert len(server.requests) == asked


def test_multilingual_tasks_that_need_the_extra(shared_data, no_extra):
    missing = missing_for_grading(load_tasks(str(shared_data / "swebench/multilingual.parquet")))
    assert {problem: len(ids) for problem, ids in missing.items()} == {borrowed.NEEDS_EXTRA: 114}
