"""DLRM forward with table-wise sharded embeddings, as in TorchRec.

Each rank sum-pools its own tables for the global batch. An all-to-all in bfloat16
gives each rank every table for its slice of the batch. The pairwise dot products
of those vectors and the dense feature then feed the first layer of the top MLP.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F

WEIGHTS = ["table", "w_top", "b_top"]


def step(ids, dense, table, w_top, b_top):
    ranks = dist.get_world_size()
    batch, local_tables, bag = ids.shape
    local_batch, dim = dense.shape

    # A rank's tables are stored end to end, and ids already include each table's offset.
    pooled = F.embedding_bag(ids.view(-1, bag), table, mode="sum")
    send = pooled.view(batch, local_tables * dim).to(dense.dtype)
    recv = torch.empty_like(send)
    dist.all_to_all_single(recv, send)
    sparse = recv.view(ranks, local_batch, local_tables, dim).transpose(0, 1)
    sparse = sparse.reshape(local_batch, ranks * local_tables, dim)

    features = torch.cat([dense.unsqueeze(1), sparse], dim=1)
    dots = torch.bmm(features, features.transpose(1, 2))
    n = features.shape[1]
    pairs = torch.triu_indices(n, n, offset=1, device=dense.device)
    x = torch.cat([dense, dots[:, pairs[0], pairs[1]]], dim=1)
    return F.relu(F.linear(x, w_top, b_top))


def example_inputs(rank, ranks, *, batch=4096, tables=32, rows=8192, dim=128, bag=8, hidden=1024):
    own = torch.Generator().manual_seed(200 + rank)
    shared = torch.Generator().manual_seed(2)
    local_tables = tables // ranks
    n = ranks * local_tables + 1
    width = dim + n * (n - 1) // 2
    ids = torch.randint(rows, (batch, local_tables, bag), generator=own)
    ids = ids + rows * torch.arange(local_tables).view(1, -1, 1)
    dense = (torch.randn(batch // ranks, dim, generator=own).relu() * 0.3).bfloat16()
    table = torch.randn(local_tables * rows, dim, generator=own) * 0.1
    w_top = (torch.randn(hidden, width, generator=shared) * width**-0.5).bfloat16()
    b_top = (torch.randn(hidden, generator=shared) * 0.1).bfloat16()
    return ids, dense, table, w_top, b_top
