import pytest
import torch

from minimax_plugin import Layout, reference, select_blocks, topk
from minimax_plugin.common.batch import Requests
from minimax_plugin.common.settings import Selection
from minimax_plugin.ops.select_blocks import scratch_bytes

from ..inputs import BLOCK, FP8, INF, NAN, SEEDS, Batch, make_batch, padded, seeded

DTYPES = [
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.float16),
    (FP8, FP8),
    (torch.bfloat16, FP8),
    (torch.float16, FP8),
]


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("layout", Layout)
@pytest.mark.parametrize("room", [4, 7])
def test_layouts_when_tokens_equal_heads(device, layout, room):
    batch = make_batch([(1, 12 * BLOCK), (3, 12 * BLOCK)], device, heads=4, fill=torch.zeros)
    for head in range(4):
        batch.query[:, head, head] = 1
        for request in range(2):
            batch.key_pages[batch.block_table[request, 2 * head + request], 9, head] = 1
    shape = (room, 4, 2) if layout is Layout.TOKEN_MAJOR else (4, room, 2)
    out = torch.full(shape, 99, dtype=torch.int32, device=device)
    ids = select_blocks(*batch, layout=layout, top_k=2, out=out)

    expected = [[[2 * head + request, 11] for head in range(4)] for request in (0, 1, 1, 1)]
    assert ids.layout is layout
    assert ids.view(Layout.TOKEN_MAJOR).tolist() == expected
    assert ids.view(Layout.HEAD_MAJOR).transpose(0, 1).tolist() == expected
    assert ids.tensor.data_ptr() == out.data_ptr()
    assert (out == 99).sum() == (room - 4) * 4 * 2
    assert torch.equal(select_blocks(*batch, layout=layout, top_k=2).tensor, ids.tensor)


@pytest.mark.parametrize("new", [1, 4, 70])
def test_ties_go_to_the_lowest_blocks(device, new):
    seeded(0)
    batch = make_batch([(new, BLOCK)], device, fill=torch.randn)
    batch = batch.but(block_table=batch.block_table.repeat(1, 256), seq_lens=ints([256 * BLOCK], device))
    assert batch.ids()[-1, 0].tolist() == [*range(15), 255]


def test_padding_gets_no_stale_ids(device):
    batch = make_batch([(1, 0), (1, 1), (1, 128), (1, 129), (0, 0), (3, 2)], device, room=40)
    batch = batch.but(query=torch.cat([batch.query, batch.query[:2]]))
    out = torch.full((9, 1, 16), 5, dtype=torch.int32, device=device)
    expected = [[], [0], [0], [0, 1], [], [0], [0], [], []]
    assert batch.ids(out=out)[:, 0].tolist() == [padded(row) for row in expected]


def test_a_padding_requests_row_of_the_table_may_be_garbage(device):
    seeded(0)
    batch = make_batch([(1, 2500), (1, 0)], device)
    rows = ints([0, 2_000_000_000], device)
    assert torch.equal(batch.but(block_table=batch.block_table[:1]).ids(table_rows=rows), batch.expected())


def test_no_tokens_and_no_requests(device):
    assert make_batch([(0, 0)], device).ids().shape == (0, 1, 16)
    batch = make_batch([], device, room=40)
    assert (batch.but(query=batch.query.new_zeros(2, 1, 128)).ids() == -1).all()


@pytest.mark.parametrize("garbage", [NAN, INF])
def test_spare_room_changes_nothing(device, garbage):
    seeded(0)
    roomy = make_batch([(1, 40 * BLOCK - 5)], device, room=8192)
    snug = roomy.but(block_table=roomy.block_table[:, :64])
    scratch = torch.full((8192,), garbage, device=device)
    assert torch.equal(roomy.ids(scratch=scratch), snug.ids())
    assert torch.equal(roomy.ids(max_seq_len=40 * BLOCK, max_query_len=1), snug.expected())


@pytest.fixture
def unchecked_device(kernel_device, monkeypatch):
    """The kernels, without the checks of values that only CPU tensors get."""
    monkeypatch.setattr("minimax_plugin.ops.select_blocks.check_lengths", lambda *_: None)
    return kernel_device


@pytest.mark.parametrize(
    ("too_low", "blocks", "new"),
    [
        *(("max_seq_len", *sizes) for sizes in ((0, 1), (2, 1), (4, 4), (6, 1), (6, 4))),
        *(("block_table", *sizes) for sizes in ((0, 1), (6, 4))),
        pytest.param("max_seq_len", 6, 80, marks=pytest.mark.gpu),
    ],
)
def test_only_tokens_past_the_bound_lose_their_ids(unchecked_device, too_low, blocks, new):
    """The second request's new tokens straddle the bound, and the third's lie far past it."""
    seeded(0)
    bound, choice = blocks * BLOCK, {"top_k": 4, "init_blocks": 1}
    lengths = [max(bound, new), bound + new // 2, 9 * BLOCK, 100]
    batch = make_batch([(new, length) for length in lengths], unchecked_device, dim=32)
    positions = torch.cat([torch.arange(length - new, length) for length in lengths])
    expected = batch.expected(**choice)
    expected[positions >= bound] = -1
    if too_low == "block_table":
        batch = batch.but(block_table=batch.block_table[:, :blocks])
    else:
        choice["max_seq_len"] = bound
    assert torch.equal(batch.ids(**choice, max_query_len=new, out=torch.full_like(expected, 3)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("new", "blocks"), [(1, 100), (1, 1500), (600, 100), (600, 1500)])
def test_a_replay_past_the_bound_gives_no_ids(new, blocks):
    """These sizes reach each method of the top-k."""
    seeded(0)
    bound = blocks * BLOCK
    batch = make_batch([(new, bound + BLOCK), (new, 5000)], "cuda")
    ids = batch.ids(max_seq_len=bound, max_query_len=new)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        batch.ids(max_seq_len=bound, max_query_len=new, out=ids)
    for excess in (0, 1, BLOCK, 0):
        batch.seq_lens[0] = bound + excess
        expected = batch.expected()
        expected[max(new - excess, 0) : new] = -1
        graph.replay()
        assert torch.equal(ids, expected)


@pytest.mark.parametrize(
    ("bound", "news", "shared"), [(1, (2, 1), False), (0, (2, 1), True), (1, (66, 1), False)]
)
def test_a_max_query_len_that_is_too_low_changes_no_id(unchecked_device, bound, news, shared):
    seeded(0)
    batch = make_batch([(new, 19 * BLOCK + 1) for new in news], unchecked_device, dim=32)
    if shared:
        batch.block_table[1, :18] = batch.block_table[0, :18]
    assert torch.equal(batch.ids(top_k=4, max_query_len=bound), batch.expected(top_k=4))


@pytest.mark.parametrize(
    ("table", "rows", "words"),
    [
        ([[0]], None, "block_table must cover all 3 blocks of request 0, got 1"),
        ([[0, -1, 2]], None, "block_table must hold pages from 0 to 3, got -1"),
        ([[0, 2**24, 2]], None, "block_table must hold pages from 0 to 3, got 16777216"),
        ([[0, 1, 2]], [-1], "table_rows must hold rows from 0 to 0, got -1"),
        ([[0, 1, 2]], [1], "table_rows must hold rows from 0 to 0, got 1"),
    ],
)
def test_the_reference_refuses_a_live_block_without_a_page(table, rows, words):
    batch = make_batch([(1, 300)], "cpu").but(block_table=ints(table, "cpu"))
    with pytest.raises(ValueError, match=words):
        batch.expected(top_k=2, table_rows=rows and ints(rows, "cpu"))


def test_no_score_pushes_out_a_forced_block(device):
    batch = make_batch([(1, 9 * BLOCK)], device, fill=torch.ones)
    batch.key_pages[batch.block_table[0, 1:7]] = INF
    batch.key_pages[batch.block_table[0, [0, 7, 8]]] = NAN
    assert batch.ids(top_k=5, init_blocks=1, local_blocks=2).tolist() == [[[0, 1, 2, 7, 8]]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_nan_products_are_ignored_and_nan_blocks_rank_last(device, dtype):
    batch = make_batch([(1, 5 * BLOCK)], device, fill=torch.ones)
    keys, table = batch.key_pages, batch.block_table[0]
    keys[table[0]] = NAN
    keys[table[1]] = -8
    keys[table[2], :-1] = NAN
    batch = batch.but(query=batch.query.to(dtype), key_pages=keys.to(dtype))
    assert batch.ids(top_k=2).tolist() == [[[2, 4]]]
    assert batch.ids(top_k=4).tolist() == [[[1, 2, 3, 4]]]


def test_later_keys_are_unseen(device):
    batch = make_batch([(2, 2 * BLOCK + 2)], device, fill=torch.ones)
    batch.key_pages[batch.block_table[0, 2], 1] = 2
    assert batch.ids(top_k=1, local_blocks=0).flatten().tolist() == [0, 2]


@pytest.mark.parametrize("seed", SEEDS)
def test_kernel_equals_reference(kernel_device, seed):
    rng = seeded(seed)
    scale = 12 if kernel_device == "cuda" else 1
    dtype, key_dtype = DTYPES[seed % len(DTYPES)]
    heads, dim = [(1, 128), (4, 128), (3, 40)][seed % 3]
    top_k, init, local = rng.choice([(16, 0, 1), (16, 0, 1), (4, 1, 2), (3, 0, 0), (2, 1, 1), (20, 2, 1)])
    news = rng.choice([[1], [4], [0, 1, 2, 37], [1, 1, 50 * scale]])
    requests = [(rng.choice(news), rng.randint(0, 4000 * scale)) for _ in range(rng.randint(1, 4))]
    batch = make_batch(requests, kernel_device, heads=heads, dim=dim, dtype=dtype, key_dtype=key_dtype)
    choice = {"top_k": top_k, "init_blocks": init, "local_blocks": local}
    bounds = {"max_query_len": max(news)} if seed % 2 else {}
    assert torch.equal(batch.ids(**choice, **bounds), batch.expected(**choice))


@pytest.mark.parametrize(("num_sms", "dim"), [(1, 128), (7, 32), pytest.param(7, 128, marks=pytest.mark.gpu)])
def test_whole_prompts_over_many_tiles(kernel_device, num_sms, dim, monkeypatch):
    from minimax_plugin.kernels.common import device
    from minimax_plugin.kernels.indexer import launch

    if kernel_device == "cpu":
        card = device.describe(kernel_device)._replace(num_sms=num_sms)
        monkeypatch.setattr(launch, "describe", lambda _: card)
    seeded(0)
    requests = (
        [(1700, 1700), (900, 2500)] if kernel_device == "cpu" else [(6000 * num_sms,) * 2, (900, 25000)]
    )
    batch = make_batch(requests, kernel_device, dim=dim)
    scores = torch.full((len(batch.query), 32 if kernel_device == "cpu" else 336), NAN, device=kernel_device)
    query, keys, table, lengths, starts = batch
    step = Requests(table, lengths, starts)
    tensors = {
        "query": query,
        "key_pages": keys,
        "scratch": scores,
        "out": starts.new_empty(len(query), 1, 4),
    }
    score, _ = launch.plan(tensors, step, Selection(4, 0, 1), len(query), scores.stride(0))
    score(tensors | step.tensors())
    for request, (new, length) in enumerate(requests):
        some, positions = slice(*starts[request : request + 2]), torch.arange(length - new, length).to(starts)
        expected = reference.block_scores(
            query[some], keys[table[request, : -(-length // BLOCK)]], positions
        )[:, 0]
        last = positions[:, None] // BLOCK
        needed = (last >= 4) & (torch.arange(expected.shape[1], device=kernel_device) < last)
        assert torch.equal(scores[some, : expected.shape[1]][needed], expected[needed])


def test_many_requests(kernel_device):
    rng = seeded(0)
    requests = [
        (rng.randint(0, 2), rng.choice([0, 100, 100, 500]))
        for _ in range(700 if kernel_device == "cuda" else 40)
    ]
    batch = make_batch(requests, kernel_device, dim=32)
    assert torch.equal(batch.ids(top_k=2, max_query_len=2), batch.expected(top_k=2))


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_shared_pages(kernel_device, seed):
    """Two families of requests share prefixes of different lengths, and pages that are no prefix at all."""
    rng = seeded(seed)
    gpu = kernel_device == "cuda"
    dtype, key_dtype = DTYPES[seed % len(DTYPES)]
    heads, new, count = [(1, 1, 32 if gpu else 4), (4, 4, 4), (1, 2, 5)][seed % 3]
    requests = [(new, rng.randint(2400, 60_000 if gpu else 2900)) for _ in range(count)]
    requests[1] = rng.choice([(0, 2500), (new, 0), (new, 700), requests[1]])
    batch = make_batch(requests, kernel_device, heads=heads, dtype=dtype, key_dtype=key_dtype)
    whole = (batch.seq_lens // BLOCK).tolist()
    for request in range(2, count):
        common = min(whole[request], whole[request - 2], rng.randint(17, 400))
        blocks = [block for block in range(common) if block == 16 or rng.random() < 0.8]
        batch.block_table[request, blocks] = batch.block_table[request - 2, blocks]
    choice = {"local_blocks": seed % 2, "top_k": 6}
    rows = torch.arange(count, device=kernel_device).flip(0)
    scratch = torch.full((2**16,), INF, device=kernel_device)
    expected = batch.expected(**choice)
    assert torch.equal(batch.ids(**choice, max_query_len=new, scratch=scratch), expected)
    flipped = batch.but(block_table=batch.block_table.flip(0))
    assert torch.equal(
        flipped.ids(**choice, max_query_len=new, table_rows=rows, scratch=scratch.fill_(INF)), expected
    )


def test_a_long_context_with_initial_blocks(kernel_device):
    seeded(0)
    batch = make_batch([(2, (9000 if kernel_device == "cuda" else 1100) * BLOCK + 1)], kernel_device, dim=32)
    assert torch.equal(batch.ids(init_blocks=3), batch.expected(init_blocks=3))


@pytest.mark.parametrize(("dtype", "key_dtype"), DTYPES)
def test_real_numbers_stay_within_the_allowance(kernel_device, dtype, key_dtype):
    seeded(0)
    new, length = (600, 70_000) if kernel_device == "cuda" else (10, 3000)
    batch = make_batch(
        [(new, length)], kernel_device, heads=4, dtype=dtype, key_dtype=key_dtype, fill=torch.randn
    )
    positions = torch.arange(length - new, length, device=kernel_device)
    scores = reference.block_scores(batch.query, batch.key_pages[batch.block_table[0]], positions)
    ours, theirs = (scores.gather(2, ids.long()).sort().values for ids in (batch.ids(), batch.expected()))
    largest = scores.nan_to_num(0).abs().amax(2, keepdim=True)
    assert ((ours - theirs).abs() <= (2e-3 if dtype == FP8 else 1e-5) * largest).all()


@pytest.mark.parametrize(("dtype", "key_dtype"), DTYPES)
def test_prefill_decode_and_verification_agree(device, dtype, key_dtype):
    """Every page holds the same keys with their axes shuffled, so only rounding tells the scores apart."""
    seeded(0)
    new, length = (300, 200 * BLOCK + 50) if device == "cuda" else (20, 8 * BLOCK + 10)
    batch = make_batch([(new, length)], device, heads=4, dtype=dtype, key_dtype=key_dtype)
    page = torch.randn(BLOCK, 128) * torch.randn(BLOCK, 128).exp()
    keys = torch.stack([page[:, torch.randperm(128)] for _ in batch.key_pages]).to(device, key_dtype)
    query = torch.randn(new, 4, 1).repeat(1, 1, 128).to(device, dtype)
    batch = batch.but(query=query, key_pages=keys)
    prefill = batch.ids(top_k=4)
    for step in (1, 4):
        starts = torch.arange(0, new + 1, step, device=device)
        table = batch.block_table.expand(new // step, -1)
        in_steps = Batch(query, keys, table, length - new + starts[1:], starts)
        assert torch.equal(in_steps.ids(top_k=4, max_query_len=step), prefill)
    if device == "cuda":  # So few requests, all on the same pages, are scored together.
        few = Batch(query[:16], keys, table[:4], length - new + starts[1:5], starts[:5])
        assert torch.equal(few.ids(top_k=4, max_query_len=4), prefill[:16])


def test_any_scratch_limit_gives_the_same_ids(device):
    seeded(0)
    batch = make_batch([(1, 2500), (9, 2305), (3, 3000)], device, heads=2)
    expected = batch.expected()
    assert torch.equal(batch.ids(scratch=scratch_bytes(1, 2, 3000)), expected)
    workspace = torch.full((scratch_bytes(5, 2, 3000) + 7,), 255, dtype=torch.uint8, device=device)
    assert torch.equal(batch.ids(scratch=workspace), expected)


def test_any_strides_and_unchanged_inputs(device):
    seeded(0)
    batch = make_batch([(2, 2500), (3, 2305)], device, heads=2)
    strided = Batch(*(torch.stack([tensor, tensor], dim=-1)[..., 1] for tensor in batch))
    assert torch.equal(strided.ids(), batch.expected())
    for after, before in zip(strided, batch, strict=True):
        torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize(("slots", "width", "gap"), [(256, 128, 0), (128, 384, 0), (128, 128, 48)])
def test_prefill_from_pages_inside_a_larger_cache(kernel_device, dtype, slots, width, gap):
    """TMA reads the first two of these, and not the last."""
    seeded(0)
    batch = make_batch([(70, 2305)], kernel_device, dtype=dtype)
    cache = torch.full((len(batch.key_pages), slots * width + gap), 400.0, device=kernel_device).to(dtype)
    pages = cache[:, gap:].unflatten(1, (slots, width))[:, -BLOCK:, -128:].copy_(batch.key_pages)
    assert torch.equal(batch.but(key_pages=pages).ids(), batch.expected())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8])
@pytest.mark.parametrize("room", [80, 8192])
def test_prefill_ignores_nan_products_and_replays_in_a_graph(dtype, room):
    """The room decides the size of the tile."""
    seeded(0)
    batch = make_batch([(300, 9000), (200, 2500)], "cuda", heads=3, dtype=dtype, room=room)
    keys = batch.key_pages.float()
    keys[::2, ::3, 5], keys[::5] = NAN, NAN
    batch = batch.but(key_pages=keys.to(dtype))
    ids = batch.ids()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        batch.ids(out=ids)
    for lengths in ([9000, 2500], [4001, 300]):
        batch.seq_lens.copy_(ints(lengths, "cuda"))
        expected = batch.expected()
        for _ in range(500):
            graph.replay()
            assert torch.equal(ids, expected)


@pytest.mark.gpu
def test_decode_sees_lengths_that_the_kernel_before_writes():
    """Decode plans its work while that kernel runs. Here it is `topk`, whose ids serve as the lengths."""
    seeded(0)
    batch = make_batch([(1, 90_000)] * 3, "cuda")
    scores = torch.zeros(3, 90_000, device="cuda")
    ids = batch.ids(max_query_len=1)
    graph = torch.cuda.CUDAGraph()
    topk(scores, 1)
    with torch.cuda.graph(graph):
        topk(scores, 1, out=batch.seq_lens[:, None])
        batch.ids(max_query_len=1, out=ids)
    for lengths in ([89_000, 5000, 0], [100, 100, 100], [2500, 70_000, 30_000]):
        scores.zero_()[range(3), lengths] = 1
        graph.replay()
        assert batch.seq_lens.tolist() == lengths
        assert torch.equal(ids, batch.expected())


def test_a_table_of_slots_is_read_in_place(device):
    seeded(0)
    batch = make_batch([(2, 2500), (3, 2305)], device)
    slots = (batch.block_table[:, :, None] * BLOCK + ints(range(BLOCK), device)).flatten(1)[:, :2501]
    table = torch.stack([slots[1], slots[1] * 0 - 1, slots[0]])
    rows = torch.tensor([2, 0], device=device)
    assert torch.equal(batch.but(block_table=table).ids(table_rows=rows, slot_table=True), batch.expected())


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"layout": "head_major"}, TypeError, "Layout.HEAD_MAJOR or Layout.TOKEN_MAJOR"),
        ({"query": torch.zeros(3, 2, 128)}, TypeError, "query must be torch.bfloat16"),
        ({"key_pages": torch.zeros(4, 64, 128).bfloat16()}, ValueError, "page_size=128"),
        ({"key_pages": torch.zeros(4, 128, 128).half()}, TypeError, "key_pages must be torch.bfloat16 or"),
        ({"key_pages": torch.zeros(0, 128, 128).bfloat16()}, ValueError, "at least one page"),
        ({"block_table": torch.zeros(2, 3).int()}, ValueError, "block_table must have shape .requests=1"),
        ({"query_start": torch.zeros(1).int()}, ValueError, "query_start must have shape"),
        ({"top_k": 65}, ValueError, "top_k must be between 1 and 64"),
        ({"init_blocks": 16}, ValueError, "init_blocks . local_blocks must be at most top_k"),
        (
            {"out": torch.zeros(2, 3, 16).int()},
            ValueError,
            "token-major out must have shape .tokens, heads=2",
        ),
        ({"out": torch.zeros(2, 2, 16).int()}, ValueError, "room for 3 tokens"),
        ({"out": torch.zeros(64).int().as_strided((3, 2, 16), (16, 8, 1))}, ValueError, "its own memory"),
        ({"scratch": 100}, ValueError, "which take 128 bytes"),
        ({"scratch": torch.zeros(999)[1:]}, ValueError, "multiple of 16 bytes"),
        ({"max_seq_len": 128}, ValueError, "seq_lens must be within max_seq_len"),
    ],
)
def test_bad_arguments(change, error, words):
    arguments = {**vars(make_batch([(3, 300)], "cpu", heads=2)), "layout": Layout.TOKEN_MAJOR}
    with pytest.raises(error, match=words):
        select_blocks(**{**arguments, **change})


@pytest.mark.gpu
@pytest.mark.parametrize("new", [1, 200])
def test_page_offsets_past_2_to_the_31(new):
    seeded(0)
    batch = make_batch([(new, 40 * BLOCK)], "cuda")
    batch.key_pages[[0, int(batch.block_table[0, 20])]] *= 2
    far = batch.key_pages.new_zeros(131_073, BLOCK, 128)
    far[-len(batch.key_pages) :] = batch.key_pages.flip(0)
    assert torch.equal(
        batch.but(key_pages=far, block_table=131_072 - batch.block_table).ids(), batch.expected()
    )


@pytest.mark.gpu
def test_a_million_tokens_under_any_scratch_limit():
    seeded(0)
    batch = make_batch(
        [(16384, 2**20)], "cuda", heads=4, fill=lambda *s: torch.randint(-2, 3, s, device="cuda").float()
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ids = batch.ids()
    assert torch.cuda.max_memory_allocated() - before <= 2**28 + 2 * ids.nbytes
    for limit in (2**24, 2**31):
        assert torch.equal(batch.ids(scratch=limit), ids)
    last = batch.but(query=batch.query[-64:], query_start=ints([0, 64], "cuda"))
    assert torch.equal(ids[-64:], last.expected())
