"""Inline PTX runs with a GPU's results, and with its memory model under the race check."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuco_ray.backends.cascade import Cascade
from cuco_ray.backends.sim.ptx.instructions import INSTRUCTIONS
from cuco_ray.backends.sim.ptx.translate import translate
from cuco_ray.model.ptx import SUMMARY

KERNELS = sorted(Path(__file__).with_name("kernels").glob("ptx/*.cu"))
NEEDED = [
    pytest.param(path, *line.groups(), id=f"{path.stem}: {line[1].strip()}")
    for path in KERNELS
    for line in re.finditer(r"^(.*;  )// (race|hang): (.*)", path.read_text(), re.MULTILINE)
]
N = 2052  # whole vectors, and several turns for each block


@pytest.mark.parametrize("path", KERNELS, ids=lambda path: path.stem)
def test_right_kernels_are_accepted(simulator, path):
    verdict = simulator.judge(path.read_text(), n=N)
    assert verdict.ok, verdict.message


@pytest.mark.gpu
@pytest.mark.parametrize("path", KERNELS, ids=lambda path: path.stem)
def test_a_gpu_agrees(simulator, path):
    with Cascade(simulator.job(n=N, backend="cuda", judge={"simulate": False})) as cascade:
        if not cascade.evaluator.arch().startswith("sm_90"):
            pytest.skip("needs Hopper")
        verdict = cascade.judge(path.read_text(), "quick")
    assert verdict.ok, verdict.message


@pytest.mark.parametrize(("path", "line", "cause", "says"), NEEDED)
def test_a_missing_wait_or_fence_is_found(simulator, path, line, cause, says):
    verdict = simulator.judge(path.read_text().replace(f"{line}//", "//"), n=N)
    assert verdict.cause == cause, verdict.message
    assert re.search(says, verdict.message), verdict.message


@pytest.mark.parametrize(("loader_waits", "cause"), [("WAIT; FENCE;", ""), ("FENCE; WAIT;", "race"), ("WAIT;", "race")])
def test_a_stage_that_was_read_is_loaded_again_only_after_a_proxy_fence(simulator, loader_waits, cause):
    fence, wait = 'PTX("fence.proxy.async.shared::cta")', "wait(empty[stage], parity ^ 1)"
    source = simulator.edited(simulator.read("ptx/bulk_ring.cu"), "arrive(empty[stage]);", "")
    source = simulator.edited(source, f"{fence};", f"arrive(empty[stage]); {fence};")  # too late for the loader
    source = simulator.edited(source, f"{wait};", loader_waits.replace("WAIT", wait).replace("FENCE", fence))
    verdict = simulator.judge(source, n=N)
    assert (verdict.cause, "a bulk load overwrites" in verdict.message) == (cause, bool(cause)), verdict.message


def test_a_try_wait_needs_its_loop(simulator):
    once = 'PTX("mbarrier.try_wait.parity.shared.b64 _, [%0], %1", "r"(shared(full + stage)), "r"(parity));'
    source = simulator.edited(simulator.read("ptx/bulk_ring.cu"), "wait(full[stage], parity);", once)
    assert simulator.judge(source, n=N).cause == "race"


@pytest.mark.parametrize(
    ("inside", "says"),
    [
        ('"add.cc.u32 %0, %0, 1;" : "+r"(x)', "add.cc.u32. Replace it with 64-bit"),
        ('"mma.sp.sync.aligned.m16n8k32.row.col.f32.f16.f16.f32 {}, {}, {}, {};"', "Replace it with cuco_ray::Gemm"),
        ('"ld.global.newest.u32 %0, [%1];" : "=r"(x) : "l"(p)', "ld.global.newest.u32. Replace it"),
        ('"@p bra DONE;"', "Write the loop in C++"),
        ('"{ .reg .pred p;"', "Write it as one"),
        ('"mov.u32 %0, tile;" : "=r"(x)', "Pass it as an operand"),
        ('"mov.u32 %0, 1;" : "=m"(x)', "Use the constraints"),
    ],
)
def test_other_ptx_says_what_to_write_instead(inside, says):
    translated = translate(inside, 0)
    assert translated.startswith("::cuco_sim::unsupported(")
    assert says in translated


WORDS = ["{", "}", ";", ",", "[", "]", "@p ", "!", "|", " %0", " %1", " p", " 1", " 1e99", "+", "L:", "bra L", "\\n"]
WORDS += [".reg .pred p;", ".reg .b128 p;", "mov.b64", "mov.u32", "add.f32", "cp.async.ca", "wgmma.mma_async", "_"]


@settings(derandomize=True, max_examples=500, database=None, deadline=None)
@given(st.lists(st.sampled_from(WORDS), max_size=12).map("".join))
def test_any_template_becomes_one_line_with_no_assembly(template):
    translated = translate(f'"{template};" : "+r"(d[0]) : "l"(p)', 0)
    assert "\n" not in translated
    assert translated.startswith(("do {", "::cuco_sim::unsupported("))


def test_the_summary_for_prompts_names_every_family():
    families = {name.split(".")[0] for name, known in INSTRUCTIONS.items() if known.call not in ("calculate", "hint")}
    assert families <= set(re.findall(r"\w+", SUMMARY))
