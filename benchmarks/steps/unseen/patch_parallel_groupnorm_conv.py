"""GroupNorm, SiLU and a 3x3 convolution on an image split by rows across ranks.

This is the second half of a ResNet block in a patch-parallel diffusion VAE decoder.
The norm's moments are all-reduced over the whole image, and the convolution takes
one halo row from each neighbour, with zeros at the image's top and bottom.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F

WEIGHTS = ["gamma", "beta", "w", "bias"]
GROUPS = 32
EPS = 1e-6


def step(x, skip, gamma, beta, w, bias):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    batch, channels, _, width = x.shape

    grouped = x.float().view(batch, GROUPS, -1)
    moments = torch.stack([grouped.mean(-1, keepdim=True), grouped.square().mean(-1, keepdim=True)])
    dist.all_reduce(moments)
    mean, mean_sq = (moments / ranks).unbind(0)
    h = ((grouped - mean) * torch.rsqrt(mean_sq - mean.square() + EPS)).view_as(x)
    h = F.silu(h * gamma.view(1, -1, 1, 1) + beta.view(1, -1, 1, 1)).to(x.dtype)

    edges = torch.stack([h[:, :, :1], h[:, :, -1:]])
    all_edges = edges.new_empty(2 * ranks, batch, channels, 1, width)
    dist.all_gather_into_tensor(all_edges, edges)
    above = all_edges[2 * rank - 1] if rank > 0 else torch.zeros_like(edges[0])
    below = all_edges[2 * rank + 2] if rank < ranks - 1 else torch.zeros_like(edges[0])

    return skip + F.conv2d(torch.cat([above, h, below], dim=2), w, bias, padding=(0, 1))


def example_inputs(rank, ranks, *, batch=1, channels=512, height=128, width=128):
    """channels must be a multiple of GROUPS."""
    own = torch.Generator().manual_seed(300 + rank)
    shared = torch.Generator().manual_seed(3)
    shape = (batch, channels, height // ranks, width)
    # Patches of a real image differ in their statistics.
    x = (torch.randn(shape, generator=own) + 0.25 * rank).bfloat16()
    skip = torch.randn(shape, generator=own).bfloat16()
    gamma = (1 + 0.1 * torch.randn(channels, generator=shared)).bfloat16()
    beta = (0.1 * torch.randn(channels, generator=shared)).bfloat16()
    w = (torch.randn(channels, channels, 3, 3, generator=shared) * (9 * channels) ** -0.5).bfloat16()
    bias = (0.1 * torch.randn(channels, generator=shared)).bfloat16()
    return x, skip, gamma, beta, w, bias
