"""An embedding whose vocabulary is split between the ranks, with learned positions."""

import torch
import torch.distributed as dist
import torch.nn.functional as F


def step(ids, table, positions):
    local = ids - dist.get_rank() * len(table)
    here = (local >= 0) & (local < len(table))
    rows = F.embedding(local * here, table) * here[:, None]
    dist.all_reduce(rows)
    return rows + positions


def example_inputs(rank, ranks, *, tokens=4096, hidden=2048, vocabulary=32768):
    table = torch.randn(vocabulary // ranks, hidden).bfloat16()
    torch.manual_seed(0)
    return torch.randint(0, vocabulary, (tokens,)), table, torch.randn(tokens, hidden).bfloat16()
