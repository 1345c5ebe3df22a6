"""The race, on samples that are drawn and not measured."""

import math
import random
from collections import Counter

import pytest

from hotops.tuner.limits import Deadline, Limits, OutOfTime
from hotops.tuner.search import Race
from hotops.tuner.timing import Disqualified, Sample


def race(
    microseconds, seed=0, noise=0.003, interruptions=0.0, limits=None, order=None, host_costs=None, host_noise=0.02
):
    """`microseconds` has each candidate's device and host time."""
    chance, calls = random.Random(seed), Counter()

    def measure(names):
        calls.update(names)
        if order is not None:
            order.extend(names)
        drift = chance.uniform(0.9, 1.3)
        return [
            Sample(
                1e-6 * device * chance.gauss(1, noise) + 2e-3 * (chance.random() < interruptions),
                1e-6 * host * drift * math.exp(chance.gauss(0, host_noise)),
                gapless=True,
            )
            for device, host in map(microseconds.get, names)
        ]

    found = Race(list(microseconds), measure, limits or Limits(), host_costs)
    found.screen(found.names, Deadline())
    found.run(Deadline())
    return found, calls


def winners(microseconds, replay=True, **options):
    return Counter(race(microseconds, seed, **options)[0].winner(replay) for seed in range(100))


def test_the_fastest_wins_wherever_it_stands():
    for fastest in "abc":
        times = dict.fromkeys("abc", (100, 50)) | {fastest: (96, 50)}
        assert winners(times) == {fastest: 100}


@pytest.mark.parametrize("challenger", [100, 99.8])
def test_the_incumbent_keeps_a_tie(challenger):
    assert winners({"incumbent": (100, 50), "challenger": (challenger, 50)}) == {"incumbent": 100}


def test_a_lead_of_little_over_one_percent_wins():
    assert winners({"incumbent": (100, 50), "challenger": (98.8, 50)}) == {"challenger": 100}


def test_tied_challengers_keep_their_order():
    assert winners({"incumbent": (120, 50), "first": (100.3, 50), "second": (100, 50)}) == {"first": 100}


def test_noise_widens_the_margin():
    times, few = {"incumbent": (100, 50), "challenger": (98, 50)}, Limits(calls=6)
    assert winners(times, limits=few)["challenger"] > 90
    assert winners(times, limits=few, noise=0.05)["challenger"] < 45


def test_host_time_counts_for_eager_use_alone():
    times = {"three launches": (20, 200), "one launch": (35, 100)}
    assert winners(times, replay=False) == {"one launch": 100}
    assert winners(times, replay=True) == {"three launches": 100}


def test_a_noisy_host_does_not_move_a_choice_that_has_the_host_cost_rule():
    times, rule = {"torch": (150, 200), "one launch": (120, 200), "three": (100, 200)}, (0, 10e-6, 35e-6)
    host_costs = dict(zip(times, rule, strict=True))
    assert winners(times, replay=False, host_costs=host_costs, host_noise=0.5) == {"one launch": 100}
    assert winners(times, replay=True, host_costs=host_costs, host_noise=0.5) == {"three": 100}


def test_eager_choices_are_within_two_percent_of_the_best():
    chance, close = random.Random(0), 0
    for seed in range(300):
        host_costs = {name: 1e-6 * chance.choice([0, 5, 10]) for name in "abcd"}
        times = {name: (chance.uniform(90, 100), 200) for name in host_costs}
        costs = {name: times[name][0] + 1e6 * host_costs[name] for name in times}
        winner = race(times, seed, noise=0.01, host_costs=host_costs, host_noise=0.5)[0].winner(replay=False)
        close += costs[winner] <= 1.02 * min(costs.values())
    assert close >= 0.98 * 300


def test_the_rule_does_not_excuse_a_call_that_keeps_the_host_waiting():
    samples = {"waits": Sample(0, 1e-2), "queues": Sample(1e-4, 1e-4, gapless=True)}
    found = Race(list(samples), lambda names: [samples[name] for name in names], Limits(), dict.fromkeys(samples, 0))
    found.screen(found.names, Deadline())
    found.run(Deadline())
    assert found.winner(replay=False) == "queues"


def test_another_process_on_the_gpu_does_not_change_the_choice():
    assert winners({"a": (830, 100), "b": (800, 100), "c": (2000, 100)}, interruptions=0.4)["b"] >= 93


def test_hopeless_candidates_get_a_call_or_two():
    _, calls = race({"hopeless": (29e6, 50), "slow": (300, 50), "a": (100, 50), "b": (100, 50)})
    assert (calls["hopeless"], calls["slow"]) == (1, 2)
    assert calls["a"] == calls["b"] > 4


def test_one_slow_call_after_a_quick_warm_up_drops_nobody():
    pauses = iter([0.08])
    seconds = {"paused": 1e-5, "slow": 5e-3}
    found = Race(list(seconds), lambda names: [Sample(0, seconds[n] + next(pauses, 0)) for n in names], Limits())
    found.first_calls = seconds
    found.screen(found.names, Deadline())
    found.run(Deadline())
    assert found.winner(replay=False) == "paused"


def test_a_clear_order_ends_the_race_early():
    assert max(race({"a": (1000, 50), "b": (1100, 50)})[1].values()) <= 4


def test_rounds_alternate():
    order = []
    race({"a": (100, 50), "b": (100, 50)}, order=order)
    assert "".join(order).startswith("ab" + "ba" + "abba" + "baab")


def test_limits_hold_for_screening_too():
    tie = {"a": (10_000, 50), "b": (9_900, 50)}
    assert set(race(tie, limits=Limits(calls=5))[1].values()) == {5}
    assert set(race(tie, limits=Limits(seconds=0.035))[1].values()) == {3}
    assert set(race(tie, limits=Limits(seconds=0.001))[1].values()) == {1}


def test_no_round_starts_that_cannot_end_in_time():
    found = Race(["a", "b"], lambda names: [Sample(10.0, 0.0, True) for _ in names], Limits(seconds=1e6))
    found.screen(found.names, Deadline())
    with pytest.raises(OutOfTime):
        found.run(Deadline(15))
    assert [len(each) for each in found.evidence.values()] == [1, 1]


def test_when_the_winner_is_disqualified_those_it_beat_come_back():
    found, calls = race({"a": (310, 50), "wrong": (100, 50), "b": (300, 50), "hopeless": (29e6, 50)})
    found.disqualify(Disqualified("wrong", "is wrong"))
    found.run(Deadline())
    assert (found.winner(replay=True), found.skipped, calls["hopeless"]) == ("b", {"wrong": "is wrong"}, 1)


def test_a_call_that_waits_for_the_gpu_is_not_chosen_for_replay():
    samples = {"queues": Sample(1e-4, 1e-4, gapless=True), "waits": Sample(5e-5, 5e-5)}
    found = Race(list(samples), lambda names: [samples[name] for name in names], Limits())
    found.screen(found.names, Deadline())
    found.run(Deadline())
    assert (found.winner(replay=False), found.winner(replay=True)) == ("waits", "queues")
