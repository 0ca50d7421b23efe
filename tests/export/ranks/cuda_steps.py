"""Exports of CUDA workloads on a GPU, beside PyTorch's own NCCL."""

import layer
import norm
import torch
from cases import counting, main, raising, rank, saying, summed
from torch.testing import assert_close


def norm_inputs(tokens, hidden=4096, dtype=torch.bfloat16):
    common = torch.Generator().manual_seed(tokens)
    made = torch.randn(tokens, hidden), torch.randn(tokens, hidden, generator=common)
    return [tensor.to("cuda", dtype) for tensor in (*made, 0.5 + torch.rand(hidden, generator=common))]


def check_norm(step, x, residual, weight):
    total = residual.float() + summed(x)
    y = total * (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight
    got = step(x, residual, weight)
    assert got[0] is residual
    assert_close([residual.float(), got[1].float()], [total, y], rtol=0.02, atol=0.05)
    return got[1]


def layer_inputs(tokens):
    x, gain = torch.randn(tokens, 40, device="cuda"), torch.randn(40, device="cuda")
    return x.to(torch.float8_e4m3fn), gain.to(torch.float8_e5m2), torch.randn(tokens, 40, device="cuda")


def check_layer(package, x, gain, residual):
    total = summed(x.float() * gain.float())
    expected = total, residual + total
    assert_close((package.step(x, gain, residual)[0], residual), expected)


def case_outputs_belong_to_the_caller():
    with counting(norm, kernel=3):
        first = check_norm(norm.step, *norm_inputs(40))
        kept = first.clone()
        check_norm(norm.step, *norm_inputs(40))
        check_norm(norm.step, *norm_inputs(1))
    assert torch.equal(first, kept)


def case_a_symmetric_tensor_is_updated_in_place_and_changed_weights_count():
    x, gain, residual = layer_inputs(7)
    with counting(layer, kernel=2), saying("prepares its weights in every step"):
        check_layer(layer, x, gain, residual)
        gain.data.copy_(layer_inputs(1)[1])  # PyTorch does not count this change
        check_layer(layer, x, gain, residual)


def case_layers_keep_their_prepared_weights():
    gains = [layer_inputs(1)[1] for _ in range(2)]
    for gain in gains:
        layer.prepare(gain=gain)
    for round_ in range(3):
        for gain in gains:
            if round_ == 2:
                gain.copy_(layer_inputs(1)[1])
            x, _, residual = layer_inputs(12)
            check_layer(layer, x, gain, residual)


def case_a_producer_writes_into_symmetric_memory():
    made, residual, weight = norm_inputs(17)
    x = norm.buffer("x", tokens=17)
    assert x.data_ptr() == norm.buffer("x", tokens=3).data_ptr()
    with saying("copies", 0):
        check_norm(norm.step, x.copy_(made), residual, weight)


def case_views_and_other_streams():
    x, residual, weight = norm_inputs(8)
    unaligned = torch.cat([weight[:rank], weight])[rank:]
    with counting(norm, kernel=2), saying("copies"):
        check_norm(norm.step, x, residual.T.contiguous().T, unaligned)
        with torch.cuda.stream(torch.cuda.Stream()):
            check_norm(norm.step, *norm_inputs(8))


def case_steps_are_ordered_with_the_default_stream():
    x, residual, weight = norm_inputs(128)
    expected = check_norm(norm.step, x, residual.clone(), weight)
    late = torch.zeros_like(x)
    torch.cuda._sleep(20_000_000)
    late.copy_(x)
    assert torch.equal(norm.step(late, residual, weight)[1].clone(), expected)


def case_graphs_replay():
    inputs, graph = norm_inputs(40), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = norm.step(*inputs)
    for _ in range(3):
        for tensor, new in zip(inputs, norm_inputs(40), strict=True):
            tensor.copy_(new)
        check_norm(lambda *_: graph.replay() or outputs, *inputs)


def case_other_sizes_run_the_baseline():
    with (
        counting(norm, fallback=3),
        saying("falls back on the baseline: it was not verified with tokens=5, hidden=512"),
    ):
        for tokens, hidden in ((5, 512), (3, 512), (200, 4096)):
            check_norm(norm.step, *norm_inputs(tokens, hidden))


def case_where_the_baseline_won_it_runs():
    with counting(norm, fallback=1), saying("the kernel lost with tokens=64"):
        check_norm(norm.step, *norm_inputs(64))


def case_other_dtypes_run_the_reference():
    with counting(norm, fallback=1), saying("falls back on the reference"):
        check_norm(norm.step, *norm_inputs(4, dtype=torch.float32))


def case_a_kernel_that_is_wrong_here_fails_its_self_check():
    import broken_layer

    with counting(broken_layer, fallback=1), saying("fails its self-check on this machine"):
        check_layer(broken_layer, *layer_inputs(5))


def case_a_gradient_is_an_error():
    x, residual, weight = norm_inputs(4)
    y = norm.step(x, residual, weight.requires_grad_())[1]
    with raising(RuntimeError, "has no gradient"):
        y.sum().backward()


def case_opcheck_and_compile():
    torch.library.opcheck(torch.ops.norm.step, norm_inputs(8))
    with counting(norm, kernel=1):
        check_norm(torch.compile(norm.step, fullgraph=True, backend="aot_eager"), *norm_inputs(8))


def case_ranks_that_disagree_get_an_error():
    with raising(norm.DisagreementError, "rank 1 made a call with x: torch.bfloat16 [999, 4096]"):
        norm.step(*norm_inputs(999 if rank else 99))


def case_it_starts_again_after_close():
    for package in (norm, layer):
        package.close()
    with counting(norm, kernel=1):
        check_norm(norm.step, *norm_inputs(2))


main(globals())
