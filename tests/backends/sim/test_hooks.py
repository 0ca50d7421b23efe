"""A product's hooks run on their real warps, so races between them are found."""

import pytest


def test_hooks_that_share_nothing_are_accepted(simulator):
    verdict = simulator.judge(simulator.read("gemm_hooks.cu"), n=64)
    assert verdict.ok, verdict.message


@pytest.mark.parametrize(
    ("n", "hooks"),
    [(65, ("ready", "the background")), (66, ("ready", "the epilogue")), (67, ("the background", "the epilogue"))],
)
def test_a_race_between_two_hooks_is_found(simulator, n, hooks):
    verdict = simulator.judge(simulator.read("gemm_hooks.cu"), n=n)
    assert verdict.cause == "race", verdict.message
    assert all(f"// in {hook}" in verdict.message for hook in hooks), verdict.message
