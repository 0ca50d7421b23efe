"""FSDP's backward pass through a linear layer: the weight's gradient, averaged into each rank's running shard."""

import torch
import torch.distributed as dist


def step(grad_out, x, grad_shard):
    grad = grad_out.T @ x
    mine = grad.new_empty(grad_shard.shape)
    dist.reduce_scatter_tensor(mine, grad, op=dist.ReduceOp.AVG)
    grad_shard += mine


def example_inputs(rank, ranks, *, tokens=1024, hidden=4096, features=4096):
    grad_out, x = torch.randn(tokens, features) / 32, torch.randn(tokens, hidden)
    return grad_out.bfloat16(), x.bfloat16(), torch.randn(features // ranks, hidden)
