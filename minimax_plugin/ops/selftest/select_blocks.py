"""The indexer's self-test. Its products are small whole numbers, so they are exact, and most scores tie."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ... import reference
from ...common.layout import BlockIds, Layout
from ...common.limits import BLOCK_SIZE, SCRATCH_BYTES
from ...common.settings import Selection
from ..select_blocks import SelectBlocksPlan, warm_select_blocks
from . import steps
from .base import Draw, Pair, SelfTest, name_of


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

    def warm(self) -> None:
        warm_select_blocks(
            torch.zeros((1, self.heads, self.dim), dtype=self.query).to(self.device),
            self.keys,
            self.max_seq_len,
            self.length_dtypes,
            table_rows=torch.zeros(1, dtype=torch.int64).to(self.device) if self.slot_table else None,
            slot_table=self.slot_table,
            scratch=self.scratch,
            **self.selection._asdict(),
        )

    def pairs(self, draw: Draw) -> Iterator[Pair]:
        self.warm()
        keys = steps.pages(draw.around_zero(1, steps.PAGES, BLOCK_SIZE, self.dim))
        cache = keys.to(self.keys).to(self.device)
        for phase, step, copies in self._steps(draw):
            query = draw.around_zero(1, step.tokens, self.heads, self.dim)
            expected = reference.select_blocks(
                query,
                keys,
                layout=Layout.TOKEN_MAJOR,
                **step.requests()._asdict(),
                **self.selection._asdict(),
            )
            queries = query.repeat(copies, 1, 1).to(self.query).to(self.device)
            for dtype in self.length_dtypes:
                requests = step.requests(self.device, copies, dtype, self.slot_table)
                requests = requests._replace(max_query_len=1 if step.each == 1 else None)
                plan = SelectBlocksPlan(requests, layout=self.layout, **self.selection._asdict())
                unwritten = BlockIds(
                    torch.full_like(expected.tensor, -2).repeat(copies, 1, 1), Layout.TOKEN_MAJOR
                )
                out = unwritten.view(self.layout).contiguous().to(self.device)
                ids = plan.run(queries, cache, out=out, scratch=self.scratch).view(Layout.TOKEN_MAJOR)
                yield Pair(f"the blocks chosen in {phase}", ids, expected.tensor)

    def _steps(self, draw: Draw) -> Iterator[tuple[str, steps.Step, int]]:
        """Few and many tokens, with short and long rows of scores, and how many copies of each to run."""
        from ...kernels.common.device import describe
        from ...kernels.topk.row import many_rows_from
        from ...kernels.topk.warp_per_row import SHORT

        on_gpu, some = self.on_gpu, self.selection.top_k + 6
        widest = min(SHORT.value + some, -(-self.max_seq_len // BLOCK_SIZE))
        short, long = min(2 * some, widest), widest if on_gpu else some
        yield "decode", steps.Step.draw(draw, (long, 0, some, 2), 1, widest), 1
        yield "shared decode", steps.Step.draw(draw, (some + 2, some), 1, short, shared=True), 1
        for step in (
            steps.Step.draw(draw, (short if on_gpu else some, 0, 1), 72 if on_gpu else 3, short),
            steps.Step.draw(draw, (long, 2), 4, widest),
        ):
            yield "prefill", step, -(-many_rows_from(describe(self.device)) // step.tokens)
