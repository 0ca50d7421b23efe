"""Trains the block with its own step, then with the export: eagerly, compiled and in a CUDA graph.

torchrun --nproc-per-node 2 compare.py. It exits with 1 if the outputs or losses differ, or the kernel did not run.
"""

import argparse
import os

import block
import fused_linear
import torch
import torch.distributed as dist

TOKENS, WARM_UP = 256, 3
LOSS_TOLERANCE, OUTPUT_TOLERANCE = 0.005, 0.02  # of each loss, and of the outputs' RMS


def train(mode, steps, device):
    """The first output, the last, and every loss."""
    torch.manual_seed(1 + dist.get_rank())
    model = block.Block().to(device)
    forward = torch.compile(model, fullgraph=True) if mode == "compiled" else model
    optimizer = torch.optim.SGD(model.parameters(), lr=2)
    batches = torch.randn(steps, TOKENS, block.HIDDEN, generator=torch.Generator().manual_seed(0)).to(device)
    x = batches[0].clone()

    def update():
        optimizer.zero_grad()
        y = forward(x)
        loss = (y - 0.5 * x).square().mean()
        loss.backward()
        optimizer.step()
        return y.detach(), loss.detach()

    results, graph = [], torch.cuda.CUDAGraph() if mode == "graph" else None
    for index, batch in enumerate(batches):
        x.copy_(batch)
        if graph is None or index < WARM_UP:
            latest = update()
        else:
            if index == WARM_UP:
                with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                    latest = update()
            graph.replay()
        results.append([tensor.clone() for tensor in latest])
    return results[0][0], results[-1][0], torch.stack([loss for _, loss in results])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", help="eager, compiled or graph; default: all that can run here")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--backend", default="nccl" if torch.cuda.is_available() else "gloo")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(arguments.backend)

    *wanted, wanted_losses = train("eager", arguments.steps, device)
    block.step = fused_linear.step  # what changing the import in block.py does
    good = True
    for mode in arguments.modes or ["eager", "compiled", "graph"][: 2 + (arguments.backend == "nccl")]:
        before = fused_linear.counters()
        *outputs, losses = train(mode, arguments.steps, device)
        calls = {way: count - before[way] for way, count in fused_linear.counters().items()}
        loss_error = float((losses / wanted_losses - 1).abs().max())
        output_error = max(float((got - want).norm() / want.norm()) for got, want in zip(outputs, wanted, strict=True))
        good &= loss_error < LOSS_TOLERANCE and output_error < OUTPUT_TOLERANCE
        good &= device == "cpu" or (calls["kernel"] > 0 and calls["fallback"] == 0)
        print(
            f"rank {dist.get_rank()}, {mode}: loss {losses[0]:.4f} to {losses[-1]:.4f}, the original's to "
            f"{wanted_losses[-1]:.4f}; losses off by {loss_error:.2%} at most, outputs by {output_error:.2%}; {calls}"
        )
    dist.destroy_process_group()
    return 0 if good else 1


if __name__ == "__main__":
    raise SystemExit(main())
