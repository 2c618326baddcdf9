"""Which of the attention's kernels serve a call, with what tiles, and how much workspace that takes."""

from typing import NamedTuple

import torch
import triton

from ...common.batch import Requests
from ..common.device import Gpu, cdiv, describe
from . import configs
from .block_list import MAX_LIST_LEN
from .tiles import RECORD
from .workspace import WorkspaceLayout


class Schedule(NamedTuple):
    gpu: Gpu
    kv_heads: int
    group: int
    """The query heads of one KV head."""
    group_pad: int
    top_k: int
    top_k_pad: int
    num_requests: int
    max_query_len: int
    max_blocks: int
    config: configs.Config
    block_q: int
    splits: int
    """The programs that share one tile's, or one token's, blocks."""
    split_kv: bool
    """Whether Hopper's decode kernel runs. If not, a q-major kernel does."""
    sm90: bool
    """Whether the q-major and kv-major kernels are those for Hopper."""
    can_overflow: bool
    """Whether a tile can have more blocks than its list holds, so that the kv-major kernel must run too."""

    @property
    def kv_major_programs(self) -> int:
        return max(1, configs.KV_MAJOR_PROGRAMS_PER_SM * self.gpu.num_sms // self.kv_heads)

    @property
    def num_partials(self) -> int:
        """The partial results that one token can have in the workspace."""
        if self.can_overflow:
            return self.top_k
        if self.split_kv and self.splits > 1:
            return self.splits
        return self.splits - 1  # Split 0 writes its partial result to `out`.

    def num_tiles(self, tokens: int) -> int:
        """One for each request if each fits in a tile. Otherwise, enough for any way to divide the tokens."""
        if self.config.decode and self.max_query_len <= self.block_q and self.num_requests:
            return self.num_requests
        return tokens // self.block_q + self.num_requests + 1

    def arguments(self) -> dict[str, int]:
        """By the names of the kernels' parameters."""
        return {
            "top_k": self.top_k,
            "max_blocks": self.max_blocks,
            "max_list_len": configs.OVERFLOW_LIST_LEN if self.can_overflow else 2**30,
            "splits": self.splits,
            "num_partials": self.num_partials,
            "GROUP": self.group,
            "GROUP_PAD": self.group_pad,
            "TOP_K_PAD": self.top_k_pad,
            "BLOCK_Q": self.block_q,
            "BLOCK_N": self.config.block_n,
            "DECODE": self.config.decode,
        }

    def workspace(self) -> WorkspaceLayout:
        record = RECORD.value if self.sm90 else 0
        return WorkspaceLayout(
            group=self.group,
            num_partials=self.num_partials,
            overflow_bytes=cdiv(self.max_blocks, 4) * 4 if self.can_overflow else 0,
            token_list_words=self.kv_major_programs if self.can_overflow else 0,
            record_words=cdiv(record, self.block_q),
            spare_words=(self.num_requests + 1) * self.kv_heads * record,
        )


def choose_schedule(
    key_pages: torch.Tensor, value_pages: torch.Tensor, blocks: torch.Tensor, heads: int, requests: Requests
) -> Schedule:
    (tokens, kv_heads, top_k), gpu = blocks.shape, describe(blocks.device)
    group_pad = triton.next_power_of_2(heads // kv_heads)
    top_k_pad = max(configs.MAX_SPLITS, triton.next_power_of_2(top_k))
    max_query_len, num_requests = max(requests.longest_query(tokens), 1), len(requests.seq_lens)
    hopper = gpu.takes_sm90 and _is_aligned(key_pages) and _is_aligned(value_pages)
    split_kv = hopper and configs.prefers_split_kv(max_query_len, tokens * kv_heads)
    config, block_q = configs.tile_for(gpu, 1 if split_kv else max_query_len, group_pad, top_k_pad)
    tiles = min(max(num_requests, 1) * cdiv(max_query_len, block_q), tokens // block_q + num_requests)
    return Schedule(
        gpu=gpu,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        group_pad=group_pad,
        top_k=top_k,
        top_k_pad=top_k_pad,
        num_requests=num_requests,
        max_query_len=max_query_len,
        max_blocks=requests.max_blocks,
        config=config,
        block_q=block_q,
        splits=configs.splits_for(gpu, config, tiles * kv_heads, top_k),
        split_kv=split_kv,
        sm90=hopper and not config.decode,
        can_overflow=not config.decode and min(requests.max_blocks, block_q * top_k) > MAX_LIST_LEN.value,
    )


def _is_aligned(pages: torch.Tensor) -> bool:
    """Hopper's kernels copy 16 bytes at a time, so Triton must see from the arguments that those align."""
    return pages.stride(3) == 1 and not any(each % 16 for each in (pages.data_ptr(), *pages.stride()[:3]))
