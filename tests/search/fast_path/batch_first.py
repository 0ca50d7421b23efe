"""A sequence-parallel MLP on [batch, sequence, hidden]."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol


def step(x, gate, up, down):
    x = funcol.all_gather_tensor(x, 1, dist.group.WORLD)
    y = ((x @ gate.T).relu() * (x @ up.T)) @ down.T
    return funcol.reduce_scatter_tensor(y, "sum", 1, dist.group.WORLD)


def example_inputs(rank, ranks, *, sequence=2048):
    shapes = (3, sequence // ranks, 32), (48, 32), (48, 32), (32, 48)
    return [torch.randn(shape).bfloat16() for shape in shapes]


SHAPES = {"default": {"sequence": range(1024, 2049, 1024)}, "sim": {"sequence": 16}}
