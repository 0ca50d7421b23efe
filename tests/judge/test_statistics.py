import random
import statistics

import pytest

from cuco_ray.judge.statistics import combined, has_outlier, median_interval, paired


@pytest.mark.parametrize("samples", [12, 40, 200])
def test_the_interval_covers_the_median_of_a_skewed_distribution(samples):
    rng = random.Random(samples)
    intervals = [median_interval([rng.lognormvariate(0, 1) for _ in range(samples)]) for _ in range(1000)]
    assert 0.98 <= sum(low <= 1 <= high for low, high in intervals) / 1000 < 1


def test_pairing_cancels_drift_and_one_outlier_moves_nothing():
    baseline = [100 + 5 * i for i in range(40)]
    candidate = [time / 1.03 for time in baseline]
    candidate[7] *= 50
    time = paired("default", baseline, candidate)
    assert time.speedup == pytest.approx(1.03)
    assert 1 < time.ci[0] < 1.03 < time.ci[1]


@pytest.mark.parametrize(("every", "slow"), [(4, 500), (20, 1000), (50, 3000)])
def test_steps_that_are_slow_now_and_then_are_no_win(every, slow):
    candidate = [80 if step % every else slow for step in range(200)]
    time = paired("default", [100] * 200, candidate)
    assert time.speedup == pytest.approx(100 * 200 / sum(candidate))


def test_a_lone_outlier_asks_for_more_samples_and_counts_once_it_recurs():
    candidate = [66 if step % 12 else 800 for step in range(48)]
    assert has_outlier([100] * 12, candidate[:12])
    assert not has_outlier([100] * 24, candidate[:24])
    assert paired("default", [100] * 24, candidate[:24]).speedup == pytest.approx(0.786, abs=0.001)


@pytest.mark.parametrize(("samples", "fast"), [(12, 2), (96, 2), (96, 3), (200, 5), (200, 10)])
def test_a_baseline_with_two_step_times_counts_at_the_faster(samples, fast):
    rng = random.Random(0)
    baseline = [(140 if step % fast else 100) * rng.uniform(0.99, 1.01) for step in range(samples)]
    time = paired("default", baseline, [105 * rng.uniform(0.99, 1.01) for _ in baseline])
    assert time.speedup == pytest.approx(100 / 105, rel=0.02)
    assert time.ci[1] < 1
    assert paired("default", baseline, [us / 1.2 for us in baseline]).speedup == pytest.approx(1.2)  # two sizes


@pytest.mark.parametrize("stalls", [1, 4])
def test_a_baselines_stalls_do_not_cover_for_them(stalls):
    baseline = [1500 if 0 < step <= stalls else 20 for step in range(200)]
    assert paired("default", baseline, [15 if step % 10 else 70 for step in range(200)]).speedup < 1


def test_ordinary_noise_leaves_a_small_gain_to_be_found():
    rng = random.Random(0)
    for _ in range(100):
        baseline, candidate = ([us + rng.expovariate(1) for _ in range(96)] for us in (103, 100))
        assert paired("default", baseline, candidate).ci[0] > 1


def test_jitter_that_both_sides_have_is_not_charged_to_the_candidate():
    rng = random.Random(0)
    sides = (([rng.lognormvariate(3, 0.15) for _ in range(200)] for _ in range(2)) for _ in range(200))
    assert statistics.fmean(paired("default", *both).speedup for both in sides) == pytest.approx(1, abs=0.004)


def test_shapes_combine_by_the_geometric_mean():
    times = [paired("a", [4] * 12, [1] * 12), paired("b", [1] * 12, [4] * 12)]
    assert combined(times)["speedup"] == pytest.approx(1)
