"""CUCO_RAY_RANDOM_STEPS=100 tries more."""

import os

import pytest

from tests.frontends.torch.random_steps import random_step


@pytest.mark.parametrize("seed", range(int(os.environ.get("CUCO_RAY_RANDOM_STEPS", 2))))
def test_the_baseline_of_a_random_step_agrees_with_pytorch(seed, written, checked):
    workload = checked(written(random_step(seed)), ranks=4 if seed % 3 == 1 else 2)
    assert "state" in workload.inputs.keys() & workload.outputs.keys()
