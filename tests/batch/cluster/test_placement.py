from probe_resume.pipeline.batch.cluster.placement import Placement


def trials(text):
    return Placement((name[0], name) for name in text.split())


def test_trials_go_to_the_worker_that_has_their_environment():
    placement = trials("a1 a2 b1 b2 c1")
    placement.cached["two"].add("a")
    assert dict(placement.place({"one": 1, "two": 1})) == {"a1": "two", "b1": "one"}
    assert dict(placement.place({"one": 2, "two": 1})) == {"a2": "two", "b2": "one", "c1": "one"}
    assert not placement


def test_a_worker_with_nothing_else_to_do_helps_another():
    placement = trials("a1 a2 a3")
    assert dict(placement.place({"one": 1, "two": 1, "busy": 0})) == {"a1": "one", "a2": "two"}


def test_a_dead_workers_environments_are_free_again():
    placement = trials("a1 b1 b2")
    placement.cached["dead"].add("a")
    assert dict(placement.place({"one": 1})) == {"a1": "one"}
