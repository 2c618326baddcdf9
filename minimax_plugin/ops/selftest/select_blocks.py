"""The indexer's self-test. Its products are small whole numbers, so they are exact, and most scores tie."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch

from ... import reference
from ...common.batch import Requests
from ...common.layout import BlockIds, Layout
from ...common.limits import BLOCK_SIZE, SCRATCH_BYTES
from ...common.settings import Selection
from ..select_blocks import SelectBlocksPlan
from . import steps
from .base import Case, Draw, Expected, SelfTest, name_of


@dataclass(frozen=True)
class SelectBlocks(SelfTest):
    selection: Selection
    heads: int
    dim: int
    query: torch.dtype
    keys: torch.dtype
    max_seq_len: int
    layout: Layout = Layout.TOKEN_MAJOR
    length_dtypes: tuple[torch.dtype, ...] = (torch.int32,)
    slot_table: bool = False
    scratch: int = SCRATCH_BYTES

    def __str__(self) -> str:
        dtypes = f"{name_of(self.query)} queries, {name_of(self.keys)} keys"
        return f"top {self.selection.top_k} blocks, {self.heads} heads, {dtypes}"

    def cases(self, draw: Draw) -> Iterator[Case]:
        keys = steps.pages(draw.around_zero(1, steps.PAGES, BLOCK_SIZE, self.dim))
        key_pages = keys.to(self.keys).to(self.device)
        for phase, step, copies in self._steps(draw):
            query = draw.around_zero(1, step.tokens, self.heads, self.dim)
            expected = cache(partial(self._expected, phase, query, keys, step.requests()))
            queries = query.repeat(copies, 1, 1).to(self.query).to(self.device)
            for dtype in self.length_dtypes:
                requests = step.requests(self.device, copies, dtype, self.slot_table)
                requests = requests._replace(max_query_len=1 if step.each == 1 else None)
                yield Case(partial(self._run, queries, key_pages, requests), expected)

    def _run(self, query: torch.Tensor, key_pages: torch.Tensor, requests: Requests) -> list[torch.Tensor]:
        unwritten = torch.full((len(query), self.heads, self.selection.top_k), -2, dtype=torch.int32)
        out = BlockIds(unwritten, Layout.TOKEN_MAJOR).view(self.layout).contiguous().to(self.device)
        plan = SelectBlocksPlan(requests, layout=self.layout, **self.selection._asdict())
        return [plan.run(query, key_pages, out=out, scratch=self.scratch).view(Layout.TOKEN_MAJOR)]

    def _expected(
        self, phase: str, query: torch.Tensor, keys: torch.Tensor, requests: Requests
    ) -> list[Expected]:
        options = {**requests._asdict(), **self.selection._asdict()}
        ids = reference.select_blocks(query, keys, layout=Layout.TOKEN_MAJOR, **options)
        return [Expected(f"the blocks chosen in {phase}", ids.tensor)]

    def _steps(self, draw: Draw) -> Iterator[tuple[str, steps.Step, int]]:
        """Steps for every kernel variant, with their copies: few or many tokens, short or long contexts."""
        from ...kernels.common.device import describe
        from ...kernels.topk.row import many_rows_from
        from ...kernels.topk.warp_per_row import SHORT

        on_gpu, some = self.on_gpu, self.selection.top_k + 6  # Blocks enough to leave a choice.
        widest = min(SHORT.value + some, -(-self.max_seq_len // BLOCK_SIZE))
        short, long = min(2 * some, widest), widest if on_gpu else some
        yield "decode", steps.Step.draw(draw, (long, 0, some, 2), 1, widest), 1
        yield "shared decode", steps.Step.draw(draw, (some + 2, some), 1, short, shared=True), 1
        for step in (
            steps.Step.draw(draw, (short if on_gpu else some, 0, 1), 72 if on_gpu else 3, short),
            steps.Step.draw(draw, (long, 2), 4, widest),
        ):
            yield "prefill", step, -(-many_rows_from(describe(self.device)) // step.tokens)
