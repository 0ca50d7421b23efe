"""FSDP's gradient step: average the gradients into shards, update each shard with AdamW, and gather the weights."""

import torch
import torch.distributed as dist


@torch.no_grad()
def step(grad, master, exp_avg, exp_avg_sq, lr=1e-3, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1):
    shard = grad.new_empty(master.shape)
    dist.reduce_scatter_tensor(shard, grad, op=dist.ReduceOp.AVG)
    shard = shard.float()
    exp_avg.lerp_(shard, 1 - betas[0])
    exp_avg_sq.mul_(betas[1]).addcmul_(shard, shard, value=1 - betas[1])
    master.mul_(1 - lr * weight_decay).addcdiv_(exp_avg, exp_avg_sq.sqrt() + eps, value=-lr)
    weights = torch.empty_like(grad)
    dist.all_gather_into_tensor(weights, master.bfloat16())
    return weights


def example_inputs(rank, ranks, *, parameters=16 * 1024 * 1024):
    shard = parameters // ranks
    grad = (0.01 * torch.randn(parameters)).bfloat16()
    return grad, 0.02 * torch.randn(shard), 0.003 * torch.randn(shard), 1e-5 + 1e-4 * torch.rand(shard)
