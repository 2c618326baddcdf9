"""A step's requests, from the metadata of vLLM's indexer or of its attention."""

from typing import Any

import torch

from ...batch import Requests, even_starts


def phases(step: Any, tokens: torch.Tensor) -> tuple[Requests | None, Requests | None, tuple[int, int, int]]:
    """The decodes, the prefills, and how many of `tokens` are theirs and padding, in that order."""
    decodes = prefills = None
    if (decode := step.decode) is not None:
        starts, each = decode.query_start_loc, decode.decode_query_len
        if starts is None:
            starts = even_starts(decode.seq_lens.shape[0], each, tokens.device)
        decodes = Requests(decode.block_table, decode.seq_lens, starts, max_query_len=each or None)
    if (prefill := step.prefill) is not None:
        bounds = (prefill.max_query_len, prefill.max_seq_len)
        prefills = Requests(prefill.block_table, prefill.seq_lens, prefill.cu_seqlens_q, None, False, *bounds)
    decoded, real = step.num_decode_tokens, step.num_actual_tokens
    return decodes, prefills, (decoded, real - decoded, tokens.shape[0] - real)
