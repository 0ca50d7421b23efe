import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuco_ray.backends.sim.preprocessed import with_host_functions
from cuco_ray.backends.sim.rewrite import to_cpp


@pytest.mark.parametrize(
    ("before", "callee"),
    [
        ("", "k"),
        ("if (a < b) ", "ns::inner::k<T, (N > 2), vector<int>>"),
        ("else ", "::k"),
        ("else ", "(*pointer)"),
        ("if (x) ", "(*pointer)"),
        ("x = 1; ", "tables[i].kernel"),
        ("{ ", "this->kernels[a > b]"),
        ("case 1: ", "pick(n)"),
        ("", "Parts<T>::template k<2>"),
    ],
)
def test_a_launch_takes_its_whole_callee(before, callee):
    rewritten = to_cpp(f"{before}{callee}<<<n >> 1, f<2>(x)>>>(a);")
    assert rewritten.startswith(f"{before}::cuco_sim::launcher(")
    assert rewritten.endswith(f"{{ {callee}(cuco_args...); }}, ::cuco_sim::configuration(n >> 1, f<2>(x)))(a);")


@pytest.mark.parametrize(
    "source",
    [
        '// k<<<1, 1>>>();\nputs("k<<<1, 1>>>() asm(x)");',
        "friend S& operator<<<vector<T>>>(S&, T);",
        '# 1 "/usr/include/stdio.h" 1 3 4\nint scanf(const char*, ...) __asm__("__isoc99_scanf");',
    ],
)
def test_what_only_looks_like_cuda_stays(source):
    assert to_cpp(source) == source


@pytest.mark.parametrize(
    ("source", "checked"),
    [
        ("__global__ void __launch_bounds__(32) k(int n) {}", True),
        ("__launch_bounds__(32) __cluster_dims__(2) __global__ void k<4>(int n) {}", True),
        ("__global__ void __launch_bounds__(32) declared(int n); void other() {}", False),
        ("__global__ void __launch_bounds__(threads) shadowed(int threads) {}", False),
    ],
)
def test_launch_bounds_are_checked_in_their_own_kernel(source, checked):
    assert ("check_launch_bounds" in to_cpp(source)) == checked


def test_only_host_functions_take_the_branches_of_the_host():
    text = """# 1 "kernel.cu"
namespace n { struct alignas(8) S {
  __device__ S() : a{1}, b(2) {
    SIDE; }
  void on_host() const {
    SIDE; }
}; }
__global__ void k() {
  SIDE; }
"""
    joined = with_host_functions(text.replace("SIDE", "device"), text.replace("SIDE", "host"))
    assert re.findall(r"(\w+); }", joined) == ["device", "host", "device"]


PIECES = [
    *"()[]<>;,\"'k \n",
    "<<<",
    ">>>",
    "::",
    "asm",
    "extern ",
    "__shared__ ",
    "alignas(",
    "__launch_bounds__(\n1) k() {",
    "/*",
    "*/",
]


@settings(derandomize=True, max_examples=500, database=None, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_any_text_keeps_its_lines(source):
    assert to_cpp(source).count("\n") == source.count("\n")
