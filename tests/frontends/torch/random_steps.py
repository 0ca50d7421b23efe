"""Small random PyTorch steps. Each move is a continuous function of a matrix `t`, whose sides the ranks divide."""

import random

LOCAL = [
    "t = {unary}",
    "t = t * {scalar} + t.flip({dim})",
    "t = torch.where(t > 0, t, t * {scalar}) + t.roll({shift}, {dim})",
    "t = t - t.{reduce}({dim}, keepdim=True) * 0.5",
    "t = t / (1 + t.abs().{reduce}())",
    "t = t.softmax({dim}) * t.shape[{dim}]",
    "t = t.log_softmax({dim}) + t.logsumexp({dim}, keepdim=True)",
    "t = F.layer_norm(t + torch.arange(t.shape[1]), t.shape[1:])",
    "t = F.rms_norm(t, t.shape[1:], eps=0.1)",
    "t = t.T",
    "t = t.reshape(t.shape[1], -1)",
    "t = t.reshape(ranks, -1, t.shape[1]).transpose(0, 1).flatten(0, 1)",
    "t = torch.cat(t.chunk(ranks, {dim})[::-1], {dim})",
    "t = torch.stack([t, -t], -1).flatten(1)[:, 1 : 1 + t.shape[1]]",
    "t = torch.cat([t[:, 1:], t[:, :1] * {scalar}], 1)",
    "t = F.pad(t, (1, 2, 2, 0), value={scalar})[1:-1, 3:]",
    "t = t.tril({shift}) - t.triu()",
    "t = t.repeat(2, 1)[1 : 1 + len(t)] + t.repeat_interleave(2, 1)[:, : t.shape[1]]",
    "t = t + t.narrow({dim}, rank * (n := t.shape[{dim}] // ranks), n).sum({dim}, keepdim=True) / n",
    "t = t.clone(); before = t[0]; kept = t + 0; t[:, ::2] *= {scalar}; t[-1] = before; t = t + kept",
    "t = t.clone(); t.T.add_(1).clamp_(max=2); t.diagonal().zero_()",
    "t = t.clone(); t[t < -1] = -1",
    "t = torch.tanh(t @ t.T / math.sqrt(t.shape[1])) @ t / len(t)",
    "t = torch.einsum('abk,ack->abc', *[t.reshape(ranks, -1, t.shape[1])] * 2).flatten(0, 1).mean(1, keepdim=True) + t",
    "t = F.conv1d(t[None], w[:, :3].to(t.dtype).mean(0).expand(len(t), 1, 3), padding=1, groups=len(t))[0]",
    "t = t[ids.repeat(len(t))[: len(t)] % len(t) - 1]",
    "t = t.gather(1, (ids[:1] + torch.arange(t.shape[1]) * 3).remainder(t.shape[1]).expand(t.shape))",
    "t = t.float().index_add(0, ids % len(t), t[:1].float().expand(len(ids), -1), alpha=0.25).to(t.dtype)",
    "t = t.scatter(1, ids.repeat(len(t))[: len(t), None] % t.shape[1], {scalar})",
    "t = t.cumsum({dim}) / t.shape[{dim}] ** 0.5",
    "t = t.sort({dim}, descending={truth}).values + t.topk(2, 1).values[:, 1:]",
    "t = t + x.argmax(1).float().mean().to(t.dtype) / x.shape[1]",
    "t = t.to(torch.{dtype})",
    "t = t * (rank + 1) if rank % 2 else t + 1",
]
COLLECTIVE = [
    "t = t.contiguous().clone(); dist.all_reduce(t, op=dist.ReduceOp.{op})",
    "u = t.contiguous().clone(); work = dist.all_reduce(u, async_op=True); t = t @ t.T @ t / t.numel(); work.wait(); "
    "t = t + u",
    "t = funcol.all_reduce(t, 'sum', group) / ranks",
    "u = [t.new_empty(t.shape) for _ in range(ranks)]; dist.all_gather(u, t.contiguous()); t = u[rank - 1] + u[0]",
    "u = funcol.all_gather_tensor(t.contiguous(), {dim}, group); "
    "t = funcol.reduce_scatter_tensor(u, 'avg', {dim}, group)",
    "u = t.new_empty(len(t) // ranks, t.shape[1]); dist.reduce_scatter(u, list(t.contiguous().chunk(ranks))); "
    "t = t.new_empty(t.shape); dist.all_gather_into_tensor(t, u)",
    "u = t.new_empty(t.shape); dist.all_to_all_single(u, t.contiguous()); t = u",
    "t = t.contiguous().clone(); dist.broadcast(t[1:], ranks - 1)",
    "t = t.contiguous().clone(); dist.reduce(t, 1)",
    "u = t.new_zeros(t.shape); works = [dist.irecv(u[1:], (rank - 1) % ranks), "
    "dist.isend(t.contiguous()[1:], (rank + 1) % ranks)]; [work.wait() for work in works]; t = t + u",
]
CHOICES = {
    "unary": ["t.sigmoid()", "F.gelu(t)", "F.silu(t)", "(t * t + 1).sqrt()", "t.clamp(-1, 1)", "F.softplus(t)", "-t"],
    "scalar": ["0.5", "-2", "1.5"],
    "dim": ["0", "1"],
    "shift": ["1", "-1", "3"],
    "reduce": ["sum", "mean", "amax"],
    "truth": ["True", "False"],
    "dtype": ["float32", "bfloat16"],
    "op": ["SUM", "MAX", "AVG"],
}


def random_step(seed, chains=3):
    """Several chains in one function share a build."""
    chance, lines = random.Random(seed), []
    for chain in range(chains):
        moves = [*chance.sample(LOCAL, 5), chance.choice(COLLECTIVE)]
        chance.shuffle(moves)
        lines.append(f"t = {chance.choice(['x', 'w', 'x.bfloat16()'])}")
        for move in moves:
            lines += move.format(**{key: chance.choice(values) for key, values in CHOICES.items()}).split("; ")
        lines.append(f"out{chain} = t")
    body = "\n    ".join(lines)
    return f"""
def step(x, w, state, ids, group=None):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    {body}
    state.mul_(0.5).add_(t.mean())
    return {", ".join(f"out{chain}" for chain in range(chains))}

def example_inputs(rank, ranks, *, rows=64, columns=48):
    return torch.randn(rows, columns), torch.randn(columns, 8), torch.randn(5), torch.randint(0, 50, (6,))

SHAPES = {{"sim": {{"rows": 12, "columns": 16}}}}
"""
