"""Seeded inputs for the attention, and an answer that is worked out a token at a time."""

import dataclasses
import itertools

import torch

from minimax_plugin import BlockIds, Layout, reference, sparse_attention

from .inputs import BLOCK, NAN


@dataclasses.dataclass
class Attention:
    query: torch.Tensor
    key_pages: torch.Tensor
    value_pages: torch.Tensor
    ids: torch.Tensor
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    query_start: torch.Tensor

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def arguments(self):
        caches, step = (self.key_pages, self.value_pages), (self.block_table, self.seq_lens, self.query_start)
        return self.query, *caches, BlockIds(self.ids, Layout.TOKEN_MAJOR), *step

    def result(self, **options):
        return sparse_attention(*self.arguments(), **{"out": torch.full_like(self.query, NAN), **options})

    def exact(self, **options):
        return reference.sparse_attention(*self.arguments(), out=self.query.double(), **options)

    def page(self, request, block):
        return int(self.block_table[request, block])


def choose(positions, kv_heads, top_k, noise):
    """Each token's own block, and the best of a score that all share plus `noise` times one of its own."""
    blocks = max([top_k, *(position // BLOCK + 1 for position in positions.tolist())])
    scores = torch.randn(kv_heads, blocks) + noise * torch.randn(len(positions), kv_heads, blocks)
    block, own = torch.arange(blocks), (positions // BLOCK)[:, None, None]
    best, ids = torch.where(block > own, -torch.inf, torch.where(block == own, torch.inf, scores)).topk(top_k)
    ids = ids.masked_fill(best == -torch.inf, blocks).sort().values
    return ids.masked_fill(ids == blocks, -1).int()


def make_attention(
    requests,
    device,
    *,
    group=16,
    kv_heads=1,
    top_k=16,
    noise=0.15,
    dtype=torch.bfloat16,
    cache=None,
    most_pages=600,
):
    """`requests` are (new tokens, length). Each one's last page is its own, with NaN past the length."""
    counts = [-(-length // BLOCK) for _, length in requests]
    shared = min(sum(counts), most_pages) + 1
    keys, values = torch.randn(2, shared + len(requests), kv_heads, BLOCK, 128, device=device)
    table = torch.randint(-(2**31), 2**31 - 1, (len(requests), max([1, *counts])), dtype=torch.int32)
    for row, (count, (_, length)) in enumerate(zip(counts, requests, strict=True)):
        if count:
            table[row, :count] = torch.randperm(max(count, shared))[:count] % shared
            table[row, count - 1] = shared + row
            keys[shared + row, :, (length - 1) % BLOCK + 1 :] = values[
                shared + row, :, (length - 1) % BLOCK + 1 :
            ] = NAN
    starts = [0, *itertools.accumulate(new for new, _ in requests)]
    positions = torch.tensor(
        [at for new, length in requests for at in range(length - new, length)], dtype=torch.int64
    )
    return Attention(
        torch.randn(starts[-1], kv_heads * group, 128).to(device, dtype),
        keys.to(cache or dtype),
        values.to(cache or dtype),
        choose(positions, kv_heads, top_k, noise).to(device),
        table.to(device),
        torch.tensor([length for _, length in requests], dtype=torch.int32, device=device),
        torch.tensor(starts, dtype=torch.int32, device=device),
    )


def assert_close(result, exact):
    """For each token and head, within a few roundings of the result's dtype."""
    error, size = (result.double() - exact).norm(dim=2), exact.norm(dim=2)
    assert (error <= 0.75 * torch.finfo(result.dtype).eps * size).all(), (error / size).nan_to_num(0).max()
