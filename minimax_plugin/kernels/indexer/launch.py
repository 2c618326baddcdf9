"""The launches of `select_blocks`: a scorer and then a top-k, for as many tokens as the scratch holds."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ...common.batch import REQUEST_TENSORS, Requests
from ...common.settings import Selection
from ...runtime.launch import Launch, Values
from ..common.device import Gpu, describe
from ..common.paging import batch_arguments, table_arguments
from . import configs, prefetch
from .qk import SM90_DIM, padded_dim
from .score import _block_scores
from .select import BLOCK_SELECT

SCORER_TENSORS = ("query", "key_pages", "scratch", *REQUEST_TENSORS)


def plan(
    tensors: Values, requests: Requests, selection: Selection, tokens_per_pass: int, stride_scores: int
) -> Iterator[Launch]:
    """`out` is a token-major view. The scratch holds `stride_scores` fp32 scores for each row of a pass."""
    query, out = tensors["query"], tensors["out"]
    (num_tokens, heads, _), max_blocks = query.shape, requests.max_blocks
    for first in range(0, num_tokens, tokens_per_pass):
        tokens = range(first, min(first + tokens_per_pass, num_tokens))
        shared = batch_arguments(requests, tokens) | {
            "stride_scores": stride_scores,
            "top_k": selection.top_k,
            "local_blocks": selection.local_blocks,
            "max_blocks": max_blocks,
            "HEADS": heads,
        }
        if max_blocks > selection.top_k:
            yield _scorer(query, tensors["key_pages"], requests, len(tokens) * heads, shared)
        yield BLOCK_SELECT.plan(
            query.device,
            len(tokens) * heads,
            max_blocks,
            selection.top_k,
            ("out", "scratch", "query_start", "seq_lens"),
            stride_out_token=out.stride(0),
            stride_out_head=out.stride(1),
            stride_out_slot=out.stride(2),
            init_blocks=selection.init_blocks,
            **shared,
        )


def _scorer(
    query: torch.Tensor, key_pages: torch.Tensor, requests: Requests, rows: int, shared: dict[str, int]
) -> Launch:
    """The launch that writes a pass's scores to the scratch, but for those that no choice needs."""
    (_, heads, dim), device = query.shape, query.device
    gpu, num_requests = describe(device), len(requests.seq_lens)
    longest, max_blocks = requests.longest_query(len(query)), requests.max_blocks
    causal = shared["local_blocks"] == 0
    sm90 = not causal and _fits_sm90(gpu, query, key_pages)
    config = configs.config_for(gpu, longest * heads, max_blocks, padded_dim(dim), query.itemsize, sm90)
    num_splits, programs = configs.grid_for(gpu, config, num_requests, rows, longest, max_blocks)
    if config.sm90_block_ms:
        kernel, arguments = _sm90_scorer(config, key_pages)
    else:
        sharing = configs.shared_prefix_programs(gpu, config, num_requests, rows, max_blocks)
        kernel, arguments = _triton_scorer(gpu, config, key_pages, num_requests, sharing, causal)
    arguments |= shared | table_arguments(requests, len(key_pages)) | gpu.pdl_options
    return Launch(
        kernel,
        (programs,),
        device,
        SCORER_TENSORS,
        stride_q_token=query.stride(0),
        stride_q_head=query.stride(1),
        stride_q_dim=query.stride(2),
        num_splits=num_splits,
        STORE_BLOCKS=config.store_blocks,
        num_warps=config.num_warps,
        enable_fp_fusion=False,
        **arguments,
    )


def _triton_scorer(
    gpu: Gpu, config: configs.Config, key_pages: torch.Tensor, num_requests: int, sharing: int, causal: bool
) -> tuple[Any, dict[str, Any]]:
    return _block_scores, {
        "stride_k_page": key_pages.stride(0),
        "stride_k_slot": key_pages.stride(1),
        "stride_k_dim": key_pages.stride(2),
        "shared_prefix_programs": sharing,
        **prefetch.arguments(key_pages, num_requests),
        "DIM": key_pages.shape[2],
        "BLOCK_M": config.block_m,
        "PACKED_KEYS": key_pages.stride(1) == key_pages.shape[2],
        "CAUSAL": causal,
        "DECODE": config.decode,
        "PREFETCH": config.decode and gpu.has_pdl and gpu.has_tma,
        "num_stages": config.num_stages,
    }


def _sm90_scorer(config: configs.Config, key_pages: torch.Tensor) -> tuple[Any, dict[str, Any]]:
    from .score_sm90 import _block_scores_sm90, key_descriptor

    rows_per_page = key_pages.stride(0) // key_pages.stride(1)
    rows = (len(key_pages) - 1) * rows_per_page + key_pages.shape[1]
    return _block_scores_sm90, {
        "descriptors": {"key_pages": partial(key_descriptor, key_pages.dtype, rows, key_pages.stride(1))},
        "rows_per_page": rows_per_page,
        "block_m": config.block_m,
        "BLOCK_MS": config.sm90_block_ms,
        "STAGES": config.num_stages,
        "REGISTER_SUBTILES": config.register_subtiles,
    }


def _fits_sm90(gpu: Gpu, query: torch.Tensor, key_pages: torch.Tensor) -> bool:
    """TMA reads the cache as one aligned matrix, with a row for each key, and indexes its rows in 32 bits."""
    (pages, page_size, dim), (stride_page, stride_slot, stride_dim) = key_pages.shape, key_pages.stride()
    usual = gpu.takes_sm90 and query.dtype == key_pages.dtype and dim == SM90_DIM.value
    aligned = key_pages.data_ptr() % 16 == 0 and stride_slot * key_pages.itemsize % 16 == 0
    matrix = stride_dim == 1 and stride_slot >= dim and stride_page % stride_slot == 0
    return usual and aligned and matrix and pages * (stride_page // stride_slot) < 2**31 - page_size
