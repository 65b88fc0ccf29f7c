import pytest

from probe_resume.pipeline.study.figures import ClaimedState, EarlyState, Opinion, critic_figures
from probe_resume.pipeline.trial.states import turns_at_depths


def claimed(task, resolved, first, second, baseline=True):
    opinions = {"c": [Opinion(first, 0.01, 2), Opinion(second, 0.03, 4)], "b": [Opinion(baseline)] * 2}
    return ClaimedState(task, resolved, opinions)


STATES = [
    claimed("a", True, True, True),
    claimed("a", True, False, True),
    claimed("b", True, True, None),
    claimed("b", False, False, False),
    claimed("c", False, False, False),
    claimed("c", False, True, True, baseline=None),
    claimed("c", False, False, False),
    claimed("d", False, None, True),
]


def test_each_rate_has_its_own_denominator():
    found = critic_figures("c", "b", STATES, [])
    assert (found.judged, found.no_verdict) == (7, 1)
    rates = (found.accuracy, found.false_accept, found.false_reject, found.agreement, found.accuracy_gain)
    assert [each.rate for each in rates] == pytest.approx([5 / 7, 1 / 4, 1 / 3, 5 / 6, 2 / 6])
    assert (found.cost_usd, found.seconds) == pytest.approx((0.02, 3))


def test_more_states_of_the_same_tasks_do_not_narrow_an_interval():
    once, thrice = (critic_figures("c", "b", STATES * times, []).accuracy for times in (1, 3))
    assert once.low < once.rate < once.high
    assert (thrice.low, thrice.high) == pytest.approx((once.low, once.high))


def test_only_states_of_one_task_and_depth_with_different_pass_rates_are_ranked():
    rows = [
        *[("a", 25, 0.0, 0.1), ("a", 25, 0.4, 0.9), ("a", 25, 1.0, 0.5), ("a", 25, 0.2, None)],
        *[("a", 50, 0.0, 0.5), ("a", 50, 1.0, 0.5)],
        *[("b", 25, 1.0, 0.0), ("b", 25, 1.0, 1.0), ("b", 75, 0.0, 1.0), ("c", 75, 1.0, 0.0)],
    ]
    early = [EarlyState(task, depth, rate, {"c": score}) for task, depth, rate, score in rows]
    ranking = critic_figures("c", "c", [], early).ranking
    assert {depth: (each.pairs, each.accuracy.rate) for depth, each in ranking.items()} == {
        "25": (3, 2 / 3),
        "50": (1, 0.5),
        "75": (0, None),
        "all": (4, 2.5 / 4),
    }


@pytest.mark.parametrize(("turns", "cuts"), [(1, []), (2, [1, 1, 1]), (4, [1, 2, 3]), (41, [10, 20, 30])])
def test_depths_lie_before_the_claim(turns, cuts):
    assert list(turns_at_depths(turns).values()) == cuts
