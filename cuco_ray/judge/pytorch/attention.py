"""Attention from plain operations, which take float64 and need no GPU."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cuco_ray.judge.pytorch.faults import Unrunnable

MAX_SCORES = 1 << 26  # at a time. Those of a long sequence, in float64, fit no GPU

_flash = torch.ops.aten._scaled_dot_product_flash_attention
FLASH = (_flash, _flash.default)  # ring attention calls it for the logarithm of each row's sum


def refuse_dropout(probability: float) -> None:
    if probability:
        raise Unrunnable("has dropout, which no kernel can repeat. Set dropout_p=0.")


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """The output and the logarithms. The other results of PyTorch's operator only serve its backward."""
    refuse_dropout(dropout_p)
    queries, keys = query.shape[-2], key.shape[-2]
    if key.shape[-3] != query.shape[-3]:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query.float() @ key.float().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:  # unlike scaled_dot_product_attention, it lines up the last query with the last key
        later = scores.new_ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
        scores = scores.masked_fill(later, -math.inf)
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1), None, None, queries, keys, None, None, None


def in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """scaled_dot_product_attention, a few queries at a time."""
    queries, keys = query.shape[-2], key.shape[-2]
    rows = max(1, MAX_SCORES // max(math.prod(query.shape[:-2]) * keys, 1))
    if rows >= queries:
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    blocks = []
    for start in range(0, queries, rows):
        part, mask = query[..., start : start + rows, :], attn_mask
        if is_causal:
            mask = part.new_ones(part.shape[-2], keys, dtype=torch.bool).tril(start)
        elif mask is not None and mask.shape[-2] > 1:
            mask = mask[..., start : start + rows, :]
        blocks.append(F.scaled_dot_product_attention(part, key, value, mask, dropout_p, **options))
    return torch.cat(blocks, -2)
