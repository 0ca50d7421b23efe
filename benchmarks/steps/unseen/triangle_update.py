"""AlphaFold's outgoing triangle multiplication, with the pair matrix sharded by rows (dynamic axial parallelism)."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

WEIGHTS = ["w_left", "w_right", "w_gate", "w_out", "gamma", "beta"]


def step(pair, normed, w_left, w_right, w_gate, w_out, gamma, beta):
    _, residues, channels = pair.shape
    right = F.glu(F.linear(normed, w_right))
    all_right = right.new_empty(residues, residues, channels)
    pending = dist.all_gather_into_tensor(all_right, right, async_op=True)
    left = F.glu(F.linear(normed, w_left))
    gate = F.linear(normed, w_gate)
    pending.wait()
    edges = torch.einsum("ikc,jkc->ijc", left, all_right)
    update = F.linear(F.layer_norm(edges, (channels,), gamma, beta), w_out)
    out = pair + torch.sigmoid(gate) * update
    return out


def example_inputs(rank, ranks, *, residues=384, channels=128):
    pair = torch.randn(residues // ranks, residues, channels)
    normed = F.layer_norm(pair, (channels,))
    torch.manual_seed(0)  # the weights are replicated
    weights = [torch.randn(n * channels, channels) * channels**-0.5 for n in (2, 2, 1, 1)]
    gamma, beta = 1 + 0.1 * torch.randn(channels), 0.1 * torch.randn(channels)
    return tuple(t.bfloat16() for t in (pair, normed, *weights, gamma, beta))
