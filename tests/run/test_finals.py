import asyncio

import pytest

from cuco_ray.run import finals
from cuco_ray.store.journal import Journal
from tests.store.records import add_trial, begin, verdict


@pytest.fixture
def choose(tmp_path):
    def choose(*kernels):
        """Each kernel is (its speed-up in the search, its depth there, its speed-up when measured again)."""
        measured = []

        async def measure(trial):
            measured.append(trial.candidate.id)
            return verdict(kernels[trial.candidate.id - 1][2], "final")

        with Journal.create(tmp_path) as journal:
            begin(journal)
            for number, (speedup, depth, _) in enumerate(kernels, 1):
                add_trial(journal, number, speedup, depth)
            return asyncio.run(finals.choose(journal, measure, finalists=3)), measured

    return choose


def test_a_clear_champion_alone_is_measured_and_the_fresh_figure_counts(choose):
    choice, measured = choose((1.2, "full", 1.2), (1.5, "full", 1.4), (None, "quick", None))
    assert (choice.best.id, choice.best.speedup, choice.best.ties, measured) == (2, 1.4, (), [2])


def test_overlapping_intervals_are_a_tie_and_the_larger_figure_is_not_picked(choose):
    choice, _ = choose((1.5, "full", 1.49), (1.495, "quick", 1.5))
    assert (choice.best.id, choice.best.speedup, choice.best.ties) == (1, 1.49, (2,))


def test_a_lucky_champion_loses_to_a_runner_up(choose):
    choice, _ = choose((1.9, "full", 1.1), (1.5, "quick", 1.5))
    assert (choice.best.id, choice.best.ties) == (2, ())


def test_a_champion_that_fails_gives_way_to_the_next(choose):
    choice, _ = choose((1.9, "full", None), (1.5, "full", 1.005), (1.2, "quick", 1.2))
    assert choice.best.id == 3
    assert "failed the final check (race)" in choice.notes[0]
    assert "is not above 1" in choice.notes[1]


def test_noise_gets_few_chances_and_then_the_baseline_wins(choose):
    choice, measured = choose(*[(1.02, "full", 1.0)] * 30, (0.9, "full", 2.0))
    assert (choice.best.origin, choice.best.speedup, len(measured)) == ("baseline", 1.0, 5)
