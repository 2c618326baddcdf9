"""Which of the attention's kernels serve a call, with what tiles, and how much workspace that takes."""

import itertools

import torch
import triton

from ...common.batch import Requests
from ...common.limits import HEAD_DIM
from ..common.device import cdiv, describe
from . import configs
from .block_list import MAX_LIST_LEN
from .tensors import Offsets
from .tiles import RECORD

ALIGN = 32
"""Each region of the workspace starts on a cache line. Its sizes are in 4-byte words."""


class Schedule:
    def __init__(
        self, keys: torch.Tensor, values: torch.Tensor, blocks: torch.Tensor, heads: int, requests: Requests
    ) -> None:
        (tokens, kv_heads, top_k), gpu = blocks.shape, describe(blocks.device)
        longest, num_requests = max(requests.longest_query(tokens), 1), len(requests.seq_lens)
        self.gpu, self.kv_heads, self.top_k = gpu, kv_heads, top_k
        self.num_requests, self.max_query_len, self.max_blocks = num_requests, longest, requests.max_blocks
        self.group = heads // kv_heads
        """The query heads of one KV head."""
        self.group_pad = triton.next_power_of_2(self.group)
        self.top_k_pad = max(configs.MAX_SPLITS, triton.next_power_of_2(top_k))

        hopper = gpu.takes_sm90 and _is_aligned(keys) and _is_aligned(values)
        self.split_kv = hopper and configs.prefers_split_kv(longest, tokens * kv_heads)
        """Whether Hopper's decode kernel runs. If not, a q-major kernel does."""
        config, block_q = configs.tile_for(
            gpu, 1 if self.split_kv else longest, self.group_pad, self.top_k_pad
        )
        self.config, self.block_q = config, block_q
        self.sm90 = hopper and not config.decode
        """Whether the q-major and kv-major kernels are those for Hopper."""
        self.can_overflow = not config.decode and min(self.max_blocks, block_q * top_k) > MAX_LIST_LEN.value
        """Whether a tile can have more blocks than its list holds, so that the kv-major kernel runs too."""
        self.kv_major_programs = max(1, configs.KV_MAJOR_PROGRAMS_PER_SM * gpu.num_sms // kv_heads)

        tiles = min(max(num_requests, 1) * cdiv(longest, block_q), tokens // block_q + num_requests)
        self.splits = configs.splits_for(gpu, config, tiles * kv_heads, top_k)
        """The programs that share one tile's, or one token's, blocks."""
        # Split 0 writes its partial result to `out`, unless it is one of several split-KV programs.
        of_splits = self.splits if self.split_kv and self.splits > 1 else self.splits - 1
        self.num_partials = top_k if self.can_overflow else of_splits
        """The partial results that one token can have in the workspace."""
        self.overflow_bytes = cdiv(self.max_blocks, 4) * 4 if self.can_overflow else 0
        """For a token: one for each block, rounded up to whole words."""

    def num_tiles(self, tokens: int) -> int:
        """One for each request if each fits in a tile. Otherwise, enough for any way to divide the tokens."""
        if self.config.decode and self.max_query_len <= self.block_q and self.num_requests:
            return self.num_requests
        return tokens // self.block_q + self.num_requests + 1

    def workspace(self, tokens: int, scratch_bytes: int) -> tuple[int, Offsets]:
        """The tokens in each of the fewest passes, of about equal size, that fit, and a pass's layout."""
        record, slots = RECORD.value if self.sm90 else 0, self.num_partials
        lse, partials = (slots + 1) * self.group, slots * self.group * HEAD_DIM // 2
        token_lists = self.kv_major_programs if self.can_overflow else 0
        # What one token needs for one KV head, in each region of `Offsets`.
        regions = (2, lse, partials, 1, self.overflow_bytes // 4, token_lists, cdiv(record, self.block_q))
        # Needed once, not for each token: the records of the tiles that are not full.
        spare = (self.num_requests + 1) * self.kv_heads * record
        each, fixed = self.kv_heads * sum(regions), spare + len(regions) * ALIGN
        if (fit := (scratch_bytes // 4 - fixed) // each) < 1:
            raise ValueError(
                f"scratch must hold one token's partial results, which take {4 * (each + fixed)} bytes, "
                f"got {scratch_bytes}"
            )
        per_pass = cdiv(tokens, cdiv(tokens, fit))
        sizes = [per_pass * self.kv_heads * words for words in regions]
        sizes[-1] += spare
        return per_pass, Offsets(*itertools.accumulate(cdiv(size, ALIGN) * ALIGN for size in sizes))


def _is_aligned(pages: torch.Tensor) -> bool:
    """Hopper's kernels copy 16 bytes at a time, so Triton must see from the arguments that those align."""
    return pages.stride(3) == 1 and not any(each % 16 for each in (pages.data_ptr(), *pages.stride()[:3]))
