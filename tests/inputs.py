"""Seeded inputs that several test files share."""

import dataclasses
import itertools
import random

import torch

from minimax_plugin import Layout, reference, select_blocks

BLOCK = 128
FP8 = torch.float8_e4m3fn
NAN, INF = float("nan"), float("inf")
SEEDS = range(96 if torch.cuda.is_available() else 24)
SCORE_KINDS = (
    "normal",
    "bits",
    "ties",
    "special",
    "ascending",
    "descending",
    "constant",
    "crowded",
    "spread",
)


def seeded(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def scores_of(kind, rows, columns, dtype=torch.float32):
    shape = (rows, columns)
    if kind == "bits":
        return torch.randint(256, (rows, columns * dtype.itemsize), dtype=torch.uint8).view(dtype)
    special = torch.tensor([NAN, -NAN, INF, -INF, 0.0, -0.0, 1e-40, -1e-40, 1.0, -1.0])
    make = {
        "normal": lambda: torch.randn(shape),
        "ties": lambda: torch.randint(-2, 3, shape),
        "special": lambda: special[torch.randint(len(special), shape)],
        "ascending": lambda: torch.randn(shape).sort().values,
        "descending": lambda: torch.randn(shape).sort(descending=True).values,
        "constant": lambda: torch.randn(rows, 1).repeat(1, columns),
        "crowded": lambda: 1 + torch.randint(64, shape) * torch.finfo(dtype).eps,
        "spread": lambda: -(torch.rand(shape) * 400 - 100).clamp(max=80).exp(),
    }
    return make[kind]().to(dtype)


def small_integers(*shape):
    """Their products are exact in every dtype and tie often, so ids must match with no allowance."""
    return torch.randint(-2, 3, shape).float()


@dataclasses.dataclass
class Batch:
    query: torch.Tensor
    key_pages: torch.Tensor
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    query_start: torch.Tensor

    def __iter__(self):
        return (getattr(self, field.name) for field in dataclasses.fields(self))

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def ids(self, **options):
        return select_blocks(*self, layout=Layout.TOKEN_MAJOR, **options).tensor

    def expected(self, **options):
        return reference.select_blocks(*self, layout=Layout.TOKEN_MAJOR, **options).tensor


def make_batch(
    requests, device, *, heads=1, dim=128, dtype=torch.bfloat16, key_dtype=None, fill=small_integers, room=0
):
    """`requests` are (new tokens, length). Pages are shuffled; unused slots and table entries are garbage."""
    counts = [-(-length // BLOCK) for _, length in requests]
    keys = fill(sum(counts) + 1, BLOCK, dim)
    table = torch.randint(-(2**31), 2**31 - 1, (len(requests), max([room, 1, *counts])), dtype=torch.int32)
    free = torch.randperm(len(keys))
    for row, (count, (_, length)) in enumerate(zip(counts, requests, strict=True)):
        table[row, :count], free = free[:count], free[count:]
        if length % BLOCK:
            keys[table[row, count - 1], length % BLOCK :] = 400
            keys[table[row, count - 1], -1] = NAN
    starts = [0, *itertools.accumulate(new for new, _ in requests)]
    return Batch(
        fill(starts[-1], heads, dim).to(device, dtype),
        keys.to(device, key_dtype or dtype),
        table.to(device),
        torch.tensor([length for _, length in requests], dtype=torch.int32, device=device),
        torch.tensor(starts, dtype=torch.int32, device=device),
    )


def padded(ids, k=16):
    return [*ids, *[-1] * (k - len(ids))]
