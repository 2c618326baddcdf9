"""A caller's mistake gets an error or the right result, or else NaN in just the tokens that it affects."""

import pytest
import torch

from minimax_plugin import Requests, SparseAttentionPlan
from minimax_plugin.runtime.op import runs_kernels

from ..attention_inputs import assert_close, make_attention
from ..inputs import BLOCK, FP8, seeded
from .test_sparse_attention import ON_GPU, SCATTERED, _drafts, each_phase, either_way, only  # noqa: F401


@pytest.fixture
def _unchecked(monkeypatch):
    """As on a GPU, where the host cannot read the lengths."""
    monkeypatch.setattr("minimax_plugin.ops.sparse_attention.check_lengths", lambda requests: None)


def assert_spoiled_only(result, exact, spoiled):
    """`spoiled` are the tokens that must be all NaN."""
    wrong = torch.zeros(len(result), dtype=torch.bool, device=result.device)
    wrong[spoiled] = True
    assert result[wrong].isnan().all()
    assert_close(result[~wrong], exact[~wrong])


def inside(memory, like):
    return memory.view(-1).view(like.dtype)[: like.numel()].view(like.shape)


@pytest.mark.parametrize("written", ["out", "scratch"])
@pytest.mark.parametrize(
    "other", ["query", "key_pages", "value_pages", "ids", "block_table", "seq_lens", "query_start"]
)
def test_an_output_that_overlaps_an_input_is_refused_after_a_good_call_too(device, written, other):
    batch = only(make_attention([(1, 256)], device), [0, 1])
    memories = [torch.zeros(2**20, dtype=torch.uint8, device=device) for _ in range(2)]
    moved = inside(memories[0], getattr(batch, other)).copy_(getattr(batch, other))
    good, bad = (
        {written: inside(each, batch.query) if written == "out" else each} for each in memories[::-1]
    )
    batch.but(**{other: moved}).result(**good)
    with pytest.raises(ValueError, match=f"{written} must not overlap {other.replace('ids', 'blocks')}"):
        batch.but(**{other: moved}).result(**bad)
    assert torch.equal(moved.view(torch.uint8), getattr(batch, other).view(torch.uint8))


def test_an_out_inside_scratch_is_refused(device):
    batch, scratch = make_attention([(1, 256)], device), torch.empty(2**18, device=device)
    with pytest.raises(ValueError, match="out must not overlap scratch"):
        batch.result(out=inside(scratch[64:], batch.query), scratch=scratch)


def test_an_out_that_interleaves_with_the_query_is_served(device):
    seeded(0)
    batch = make_attention([(3, 256)], device)
    query, out = torch.cat([batch.query, batch.query], 1).chunk(2, 1)
    assert_close(batch.but(query=query).result(out=out), batch.exact())


def test_compiled_code_never_returns_a_wrong_result_for_out_as_query(device):
    seeded(0)
    torch.compiler.reset()
    batch = only(make_attention([(1, 256)], device), [0, 1])
    exact, plan = batch.exact(), SparseAttentionPlan(Requests(*batch.arguments()[4:]))
    compiled = torch.compile(
        lambda query, *rest: plan.run(query, *rest, out=query), fullgraph=True, backend="aot_eager"
    )
    try:
        result = compiled(*batch.arguments()[:4])
    except ValueError as error:
        assert "out must not overlap query" in str(error)  # noqa: PT017
    else:
        assert_close(result, exact)


@either_way
@pytest.mark.parametrize(
    ("news", "bound"), [((2,), 1), ((2, 0), 1), ((1, 3, 1), 0), ((1, 7, 2), 2), ((20, 1), 6), ((40, 1), 17)]
)
def test_a_low_max_query_len_gives_each_token_its_result_or_nan(device, news, bound):
    seeded(0)
    batch = make_attention([(new, 300) for new in news], device, group=4)
    stale = torch.full((2**21,), 0x3F, dtype=torch.uint8, device=device)
    result = batch.result(max_query_len=bound, out=torch.ones_like(batch.query), scratch=stale)
    spoiled = result.isnan().flatten(1).any(1)
    assert_spoiled_only(result, batch.exact(), spoiled)
    within = torch.cat([torch.arange(new) < bound for new in news])
    assert not spoiled[within].any()


@either_way
@each_phase
@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize("cache", [None, FP8])
@pytest.mark.parametrize("bound", ["max_seq_len", "the table's width"])
def test_tokens_past_the_bound_on_the_length_get_nan(kernel_device, new, cache, bound):
    """The middle request crosses the bound. One token past it has only -1, as `select_blocks` gives it."""
    seeded(0)
    past = (new + 1) // 2
    batch = make_attention([(1, 200), (new, 256 + past), (new, 256)], kernel_device, group=4, cache=cache)
    exact, batch.ids[new] = batch.exact(), -1
    if bound == "max_seq_len":
        result = batch.result(max_query_len=new, max_seq_len=256)
    else:
        result = batch.but(block_table=batch.block_table[:, :2]).result(max_query_len=new)
    assert_spoiled_only(result, exact, slice(1 + new - past, 1 + new))


@either_way
@each_phase
@pytest.mark.parametrize("top_k", [16, 40])
def test_a_repeated_id_counts_once(device, new, top_k):
    seeded(0)
    batch = make_attention([(new, 300)], device, group=4, top_k=top_k)
    batch.ids.fill_(-1)[:, 0, 1] = 1
    batch.ids[1:2, 0, 0] = 0
    batch.ids[0, 0, [0, 2, top_k - 1]] = torch.tensor([0, 0, 1]).to(batch.ids)
    assert_close(batch.result(), batch.exact())


def test_a_repeated_id_spoils_no_other_token(device):
    seeded(0)
    batch = only(make_attention([(17, 256)], device), [0, 0], [0, 1], *[[-1, 1]] * 15)
    assert_close(batch.result(), batch.exact())


def test_repeated_ids_among_scattered_choices(kernel_device):
    """These tiles overflow to the kv-major kernel."""
    seeded(0)
    batch = make_attention([(900 if ON_GPU else 17, 20_000)], kernel_device, group=8, noise=SCATTERED)
    batch.ids[::3, :, 5] = batch.ids[::3, :, 0]
    stale = torch.full((2**26 if ON_GPU else 2**21,), 0x3F, dtype=torch.uint8, device=kernel_device)
    assert_close(batch.result(scratch=stale), batch.exact())


@each_phase
@pytest.mark.parametrize("block", [3, 2**24, 2**25, 2**31 - 1, -2])
def test_an_id_that_the_token_cannot_see_is_ignored(device, new, block):
    seeded(0)
    batch = make_attention([(new, 300)], device, group=2)
    assert_close(only(batch, [1, block]).result(), only(batch, [1]).exact())


@either_way
@each_phase
@pytest.mark.parametrize(
    "fault", ["past the pages", "negative", "negative slot", "slot inside a page", "row"]
)
def test_tokens_that_need_a_page_or_a_row_that_does_not_exist_get_nan(device, new, fault):
    """In the first request, every other token chooses block 0. The reference raises instead."""
    seeded(0)
    batch = only(make_attention([(new, 300), (1, 300)], device, group=4), [0, 2], [1, 2])
    exact, spoiled, options = batch.exact(), slice(0, new, 2), {"max_query_len": new}
    if "slot" in fault:
        batch.block_table = (batch.block_table * BLOCK).repeat_interleave(BLOCK, 1)
        options["slot_table"] = True
    if fault == "row":
        options["table_rows"], spoiled = torch.tensor([2, 1], device=device), slice(new)
    else:
        batch.block_table[0, 0] = {"past the pages": len(batch.key_pages), "slot inside a page": 5}.get(
            fault, -1
        )
    if runs_kernels(batch.query):
        assert_spoiled_only(batch.result(**options), exact, spoiled)
    else:
        with pytest.raises(ValueError, match=r"block_table|table_rows"):
            batch.result(**options)


def test_a_plans_attributes_cannot_be_set():
    requests = Requests(*make_attention([(1, 1)], "cpu").arguments()[4:])
    plan = SparseAttentionPlan(requests)
    for name in ("requests", "max_query_len"):
        with pytest.raises(AttributeError):
            setattr(plan, name, None)
    assert plan.requests is requests
