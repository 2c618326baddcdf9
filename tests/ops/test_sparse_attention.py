import pytest
import torch

from minimax_plugin import BlockIds, Layout, Requests, SparseAttentionPlan, sparse_attention
from minimax_plugin.ops import selftest
from minimax_plugin.ops.sparse_attention import _OP, attention_scratch_bytes

from ..attention_inputs import assert_close, choose, make_attention
from ..inputs import BLOCK, FP8, INF, NAN, SEEDS, seeded

ON_GPU = torch.cuda.is_available()
DTYPES = [(torch.bfloat16, None), (torch.bfloat16, FP8), (torch.float16, None), (torch.float16, FP8)]
SCATTERED = 1e3
PHASES = {"decode": 1, "verification": 4, "prefill": 20}
each_phase = pytest.mark.parametrize("new", PHASES.values(), ids=PHASES)


@pytest.fixture(params=["split-KV", "q-major"][not ON_GPU :])
def _drafts(request, monkeypatch):
    """Hopper runs a few drafts split-KV, and many q-major. Here a few go either way."""
    if ON_GPU and request.param == "q-major":
        monkeypatch.setattr("minimax_plugin.kernels.attention.configs.MAX_SPLIT_KV_DRAFTS", 0)


either_way = pytest.mark.usefixtures("_drafts")


def only(batch, *rows):
    """With these blocks for the tokens in turn."""
    ids = [[*row, *[-1] * (16 - len(row))] for row in rows]
    return batch.but(
        ids=torch.tensor([ids[token % len(ids)] for token in range(len(batch.query))]).to(batch.ids)[:, None]
    )


def test_the_reference_is_the_formula():
    seeded(0)
    batch = make_attention([(3, 700), (2, 129)], "cpu", group=2, kv_heads=2, top_k=3, noise=SCATTERED)
    exact = batch.exact(scale=0.1, k_scale=0.5, v_scale=2.0)
    for token, (request, position) in enumerate([(0, 697), (0, 698), (0, 699), (1, 127), (1, 128)]):
        for head in range(4):
            seen = [at for at in range(position + 1) if at // BLOCK in batch.ids[token, head // 2].tolist()]
            keys, values = (
                torch.stack(
                    [pages[batch.page(request, at // BLOCK), head // 2, at % BLOCK] for at in seen]
                ).double()
                for pages in (batch.key_pages, batch.value_pages)
            )
            weights = (0.05 * keys @ batch.query[token, head].double()).softmax(0)
            torch.testing.assert_close(exact[token, head], 2 * weights @ values)


@either_way
@pytest.mark.parametrize("seed", SEEDS[: 32 if ON_GPU else 8])
def test_kernel_equals_reference(kernel_device, seed):
    rng = seeded(seed)
    (dtype, cache), group, kv_heads, top_k = [
        (DTYPES[0], 16, 1, 16),
        (DTYPES[1], 8, 2, 16),
        (DTYPES[2], 3, 1, 20),
        (DTYPES[3], 1, 2, 5),
    ][seed % 4]
    news = [[0, 1, 2, 900 if ON_GPU else 18], [1, 4, 7], [1], [1, 40]][seed // 4 % 4]
    longest = 30_000 if ON_GPU or seed < 2 else 900
    requests = [
        (news[-1], longest),
        *((rng.choice(news), rng.randint(0, longest if ON_GPU else 300)) for _ in range(rng.randint(1, 3))),
    ]
    noise = rng.choice([0.15, 0.6, SCATTERED])
    batch = make_attention(
        requests,
        kernel_device,
        group=group,
        kv_heads=kv_heads,
        top_k=top_k,
        noise=noise,
        dtype=dtype,
        cache=cache,
    )
    result = batch.result(max_query_len=max(news))
    assert_close(result, batch.exact())
    if ON_GPU:
        assert torch.equal(result, batch.result(max_query_len=max(news)))


@pytest.mark.parametrize("passes", [1, 3])
def test_scattered_choices_go_kv_major_under_any_scratch_limit(kernel_device, passes):
    seeded(0)
    requests = [(2100, 40_000), (1, 9000), (333, 20_000)] if ON_GPU else [(1, 300), (19, 9500)]
    batch = make_attention(requests, kernel_device, group=8, noise=SCATTERED)
    size = attention_scratch_bytes(len(batch.query) // passes + 2, 8, 1, 16, 40_000)
    scratch = torch.full((size,), 1, dtype=torch.uint8, device=kernel_device)
    assert_close(batch.result(scratch=scratch), batch.exact())
    assert (scratch != 1).sum() > size // 4  # It did hold partial results.


@either_way
@each_phase
@pytest.mark.parametrize("garbage", [NAN, INF])
def test_garbage_past_the_length_is_as_zeros(device, new, garbage):
    seeded(0)
    batch = make_attention([(new, 300)], device)
    zeros, spoilt = (
        batch.but(key_pages=batch.key_pages.nan_to_num(fill), value_pages=batch.value_pages.nan_to_num(fill))
        for fill in (0.0, garbage)
    )
    assert torch.equal(spoilt.result(), zeros.result())


@either_way
@pytest.mark.parametrize("new", [4, 20])
def test_a_later_key_in_the_own_block_has_no_weight(device, new):
    seeded(0)
    batch = make_attention([(new, 300)], device)
    before = batch.result()
    batch.key_pages[batch.page(0, 2), 0, 299 % BLOCK] = 1e4 * batch.query[-2, 0]
    after = batch.result()
    assert torch.equal(after[:-1], before[:-1])
    assert not torch.equal(after[-1], before[-1])


@either_way
@each_phase
def test_masked_keys_do_not_count_as_a_score_of_zero(device, new):
    seeded(0)
    batch = make_attention([(new, 40)], device)
    batch.query.fill_(1)
    batch.key_pages.mul_(0.1).sub_(50 / 128**0.5)
    assert_close(batch.result(), batch.exact())


@either_way
@each_phase
def test_minus_one_is_not_block_zero(device, new):
    seeded(0)
    batch = only(make_attention([(new, 500)], device), [2])
    before = batch.result()
    batch.key_pages[batch.page(0, 0)] = batch.value_pages[batch.page(0, 0)] = 1e30
    assert torch.equal(batch.result(), before)
    assert_close(before, batch.exact())


@either_way
@pytest.mark.parametrize("new", [2, 18])
@pytest.mark.parametrize("poison", [1e30, NAN, INF])
def test_a_neighbours_block_does_not_leak_in(device, new, poison):
    seeded(0)
    batch = only(make_attention([(new, 500)], device), [0, 3], [1, 3])
    before = batch.result()
    assert_close(before, batch.exact())
    batch.key_pages[batch.page(0, 1)] = batch.value_pages[batch.page(0, 1)] = poison
    after = batch.result()
    assert torch.equal(after[::2], before[::2])
    assert not torch.equal(after[1::2], before[1::2])


@either_way
@each_phase
def test_padding_and_tokens_that_see_nothing_get_zeros(device, new):
    seeded(0)
    batch = make_attention([(1, 200), (new, 0), (new, 200), (new, 200), (3, 9)], device)
    batch.ids[1 : 1 + new, 0, 0] = 0
    batch.ids[1 + new : 1 + 2 * new] = torch.tensor([5, *[-1] * 15])
    batch = batch.but(
        seq_lens=batch.seq_lens[1:4], query_start=batch.query_start[1:5], block_table=batch.block_table[1:4]
    )
    result = batch.result(max_query_len=new)
    assert (result != 0).flatten(1).any(1).nonzero().flatten().tolist() == [*range(1 + 2 * new, 1 + 3 * new)]
    assert_close(result, batch.exact())


def test_no_tokens_and_no_requests(device):
    assert make_attention([(0, 0)], device).result().shape == (0, 16, 128)
    batch = make_attention([(2, 9)], device)
    none = batch.but(
        seq_lens=batch.seq_lens[:0], query_start=batch.query_start[:1], block_table=batch.block_table[:0]
    )
    assert (none.result() == 0).all()


@pytest.mark.parametrize("new", [1, 20])
@pytest.mark.parametrize("layout", ["packed", "heads inside", "odd"])
def test_strides_change_nothing(device, new, layout):
    seeded(0)
    batch = make_attention([(new, 300)], device, group=4, kv_heads=2)
    caches, query, out = (batch.key_pages, batch.value_pages), batch.query, torch.empty_like(batch.query)
    if layout == "packed":
        keys, values = torch.cat(caches, 3).split(128, 3)
    elif layout == "heads inside":
        keys, values = (pages.transpose(1, 2).contiguous().transpose(1, 2) for pages in caches)
    else:
        keys, values, query, out = (torch.stack([each, each], -1)[..., 1] for each in (*caches, query, out))
    slots = (batch.block_table[..., None] * BLOCK + torch.arange(BLOCK).to(batch.block_table)).flatten(1)
    blocks = BlockIds(batch.ids.transpose(0, 1).contiguous(), Layout.HEAD_MAJOR)
    step = (torch.cat([slots * 0 - 1, slots]), batch.seq_lens, batch.query_start)
    rows = torch.ones(1, dtype=torch.int64, device=device)
    assert (
        sparse_attention(query, keys, values, blocks, *step, out=out, table_rows=rows, slot_table=True) is out
    )
    assert_close(out, batch.exact())


@either_way
@each_phase
@pytest.mark.parametrize("size", [1.0, 2.0**30, 2.0**-30])
def test_fp8_with_scales_is_as_the_widened_cache(device, new, size):
    """With queries far outside fp16's range too."""
    seeded(0)
    batch = make_attention([(new, 300)], device, cache=FP8)
    widened = batch.but(
        key_pages=batch.key_pages.bfloat16() * 0.5, value_pages=batch.value_pages.bfloat16() * 2
    )
    result = batch.but(query=batch.query * size).result(scale=128**-0.5 / size, k_scale=0.5, v_scale=2.0)
    assert_close(result, widened.exact())


def test_layers_share_a_plan(device):
    seeded(0)
    step = make_attention([(1, 300), (1, 200)], device)
    plan = SparseAttentionPlan(Requests(step.block_table, step.seq_lens, step.query_start, max_query_len=1))
    for v_scale in (1.0, 1.0, 2.0):
        layer = step.but(query=torch.randn_like(step.query), value_pages=step.value_pages * 3)
        assert torch.equal(
            plan.run(*layer.arguments()[:4], v_scale=v_scale), layer.result(max_query_len=1, v_scale=v_scale)
        )


def test_each_layer_may_have_its_own_scales_without_planning_again(device):
    seeded(0)
    batch = make_attention([(20, 200)], device)
    for scales in ({}, {"k_scale": 0.5}, {"scale": 0.05, "v_scale": 2}):
        assert_close(batch.result(**scales), batch.exact(**scales))
    assert len(_OP.cache) == 1
    with pytest.raises(ValueError, match="k_scale must be finite"):
        batch.result(k_scale=NAN)


@pytest.mark.parametrize("given", [False, True])
def test_torch_compile(device, given):
    seeded(0)
    torch.compiler.reset()
    compiled = torch.compile(
        sparse_attention, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for requests in ([(2, 200)], [(1, 100), (3, 150)]):
        batch = make_attention(requests, device)
        buffers = (
            {"out": torch.empty_like(batch.query), "scratch": torch.empty(2**18, device=device)}
            if given
            else {}
        )
        assert torch.equal(compiled(*batch.arguments(), **buffers), batch.result())


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"query": torch.zeros(3, 16, 64).bfloat16()}, ValueError, "dim=128"),
        (
            {"query": torch.zeros(3, 17, 128).bfloat16()},
            ValueError,
            "1 to 16 heads for each KV head, got 17 for 1",
        ),
        (
            {"value_pages": torch.zeros(5, 1, 128, 128).to(FP8)},
            TypeError,
            "value_pages must be torch.bfloat16",
        ),
        ({"key_pages": torch.zeros(5, 1, 128, 128).to(torch.float8_e5m2)}, TypeError, "key_pages must be"),
        ({"blocks": torch.zeros(3, 1, 16).int()}, TypeError, "blocks must be BlockIds"),
        ({"blocks": BlockIds(torch.zeros(3, 1, 16).int(), Layout.HEAD_MAJOR)}, ValueError, "kv_heads=1"),
        (
            {"blocks": BlockIds(torch.zeros(2, 1, 16).int(), Layout.TOKEN_MAJOR)},
            ValueError,
            "at least 3, got 2",
        ),
        ({"k_scale": 0.0}, ValueError, "must be above 0"),
        ({"scale": 1e39, "k_scale": 1e-30}, ValueError, "scale must be finite in fp32"),
        ({"v_scale": torch.ones(())}, TypeError, "v_scale must be a number"),
        ({"out": torch.zeros(3, 16, 128)}, TypeError, "out must be torch.bfloat16"),
        ({"scratch": 100}, ValueError, "scratch must hold one token's partial results"),
        ({"max_seq_len": 128}, ValueError, "seq_lens must be within max_seq_len"),
    ],
)
def test_bad_arguments(change, error, words, kernel_device):
    on = kernel_device if "scratch" in change else "cpu"
    arguments = vars(make_attention([(3, 300)], on))
    arguments["blocks"] = BlockIds(arguments.pop("ids"), Layout.TOKEN_MAJOR)
    with pytest.raises(error, match=words):
        sparse_attention(**{**arguments, **change})


@pytest.mark.gpu
@pytest.mark.parametrize("hot", [False, True])
def test_a_million_tokens_of_scattered_choices(hot):
    """`hot`: every token also chooses block 0."""
    seeded(0)
    batch = make_attention([(2048, 2**20)], "cuda", noise=SCATTERED)
    if hot:
        batch.ids[..., 0] = 0
    last = batch.but(
        query=batch.query[-20:], ids=batch.ids[-20:], query_start=batch.query_start.clamp(max=20)
    )
    assert_close(batch.result()[-20:], last.exact())


@pytest.mark.gpu
@pytest.mark.parametrize("new", [1, 200])
def test_pages_past_2_to_the_31(new):
    seeded(0)
    batch = make_attention([(new, 20_000)], "cuda", noise=SCATTERED)
    far = batch.key_pages.new_empty(65_536 + len(batch.key_pages), 1, BLOCK, 256)
    far[65_536:] = torch.cat([batch.key_pages, batch.value_pages], 3)
    moved = batch.but(
        key_pages=far[..., :128], value_pages=far[..., 128:], block_table=batch.block_table + 65_536
    )
    assert_close(moved.result(), batch.exact())


@pytest.mark.gpu
@either_way
@pytest.mark.parametrize("new", [1, 4, 60])
def test_a_graph_keeps_no_old_state(new):
    rng = seeded(0)
    batch = make_attention([(new, 2**14)] * 4, "cuda")
    out, graph = batch.result(max_query_len=new), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        batch.result(max_query_len=new, out=out)
    choices = [choose(torch.full((4 * new,), 2**14 - 1), 1, 16, noise).cuda() for noise in (0.15, SCATTERED)]
    for _ in range(1000):
        batch.seq_lens.copy_(torch.tensor([rng.choice([0, 2**14, rng.randint(1, 2**14)]) for _ in range(4)]))
        batch.query_start[1:] = torch.tensor([rng.randint(0, new) for _ in range(4)]).cumsum(0)
        batch.block_table.copy_(batch.block_table.roll(7))
        batch.ids.copy_(rng.choice(choices))
        graph.replay()
        assert torch.equal(out, batch.result(max_query_len=new))


@pytest.mark.gpu
def test_nothing_compiles_after_the_warm_up_or_waits_for_the_gpu(monkeypatch):
    import triton

    seeded(0)
    steps = [
        [(1, 1)],
        [(1, 9000)] * 200,
        [(3, 500)] * 16,
        [(4, 5000)],
        [(16, 900), (1, 17)],
        [(17, 17)],
        [(1000, 20_000), (1, 5)],
    ]
    batches = [(make_attention(step, "cuda"), max(step)[0]) for step in steps]
    first = batches[0][0]
    pages = (first.key_pages, first.value_pages)
    selftest.SparseAttention.like(*pages, 16, 16, torch.bfloat16).warm(*pages)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"])
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch, longest in batches:
            batch.result(max_query_len=longest)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []
