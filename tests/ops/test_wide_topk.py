"""`topk` for a large k or long rows, which takes the pyramid."""

import pytest
import torch

from minimax_plugin import reference, topk
from minimax_plugin.common.limits import MAX_COLUMNS, MAX_K, SCRATCH_BYTES
from minimax_plugin.kernels.topk.large_k import launch, threshold

from ..inputs import INF, NAN, SCORE_KINDS, SEEDS, scores_of, seeded

ON_GPU = torch.cuda.is_available()
DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float16]


def stored(scores, how):
    """The same values in another kind of memory, with winning garbage all round."""
    rows, columns = scores.shape
    if how == "transposed":
        return scores.T.contiguous().T
    first = int(how == "unaligned")
    room = scores.new_full((rows, columns // 16 * 16 + 32), INF)
    return room[:, first : first + columns].copy_(scores)


@pytest.mark.parametrize("seed", SEEDS[:: 1 if ON_GPU else 2])
def test_equals_a_stable_sort(kernel_device, seed):
    rng = seeded(seed)
    k = rng.choice([65, 255, 256, 257, 512, 513, 2047, 2048, 2048, 4096, 4097, MAX_K])
    near = rng.choice([k, 4 * k, 16 * k, 64 * k if ON_GPU else k])
    columns = rng.choice([near + 1, near + 3, rng.randrange(k, 1_500_000 if ON_GPU else 70_000)])
    dtype = rng.choice(DTYPES)
    scores = torch.cat([scores_of(kind, 1, columns, dtype) for kind in SCORE_KINDS]).to(kernel_device)
    scores = stored(scores, rng.choice(["aligned", "aligned", "unaligned", "transposed"]))
    windows = {}
    if rng.random() < 0.6:
        for name, low, high in (("starts", -3, columns // 3), ("ends", columns // 2, columns + 3)):
            windows[name] = torch.randint(low, high, (len(scores),), dtype=torch.int32, device=kernel_device)
    expected = reference.topk(scores, k, **windows)
    assert torch.equal(topk(scores, k, **windows), expected)

    # A few rows are spread over the device, and many are not.
    some = torch.arange(150, device=kernel_device) % len(scores) if ON_GPU else [seed % len(scores)]
    windows = {name: bounds[some] for name, bounds in windows.items()}
    assert torch.equal(topk(scores[some], k, **windows), expected[some])


@pytest.mark.parametrize("k", [1, 16, 64])
def test_a_small_k_gets_the_same_ids_from_every_method(kernel_device, k, monkeypatch):
    seeded(k)
    scores = torch.cat([scores_of(kind, 1, 17_001) for kind in ("bits", "ties", "special")]).to(kernel_device)
    starts = torch.tensor([0, 77, 16_001], device=kernel_device)
    expected = reference.topk(scores, k, starts=starts)
    assert torch.equal(topk(scores, k, starts=starts), expected)
    monkeypatch.setattr("minimax_plugin.kernels.topk.row.FEW_ROWS_PER_SM", 0)
    assert torch.equal(topk(scores, k, starts=starts), expected)


@pytest.mark.parametrize("filler", [NAN, -INF, 0.0])
@pytest.mark.parametrize("numbers", [0, 255, 256, 257])
def test_about_k_numbers_among_ties_in_an_unaligned_window(kernel_device, filler, numbers):
    seeded(numbers)
    scores = torch.full((1, 5003), filler)
    scores[0, 7 + torch.randperm(4990)[:numbers]] = torch.rand(numbers) + 1
    window = {"starts": torch.tensor([7]), "ends": torch.tensor([4997])}
    found = topk(scores.to(kernel_device), 256, **{name: at.to(kernel_device) for name, at in window.items()})
    assert torch.equal(found.cpu(), reference.topk(scores, 256, **window))


@pytest.mark.parametrize("every", [4, 16])
def test_winners_that_never_share_a_group(kernel_device, every):
    """The descent speculates that some groups hold two winners, and must recover."""
    seeded(every)
    scores = torch.rand(3, 8192 * every, device=kernel_device)
    scores[:, 1::every] += 2
    assert torch.equal(topk(scores, 2048), reference.topk(scores, 2048))


def test_out_may_have_any_strides(kernel_device):
    seeded(0)
    scores = torch.randn(3, 500, device=kernel_device)
    buffer = torch.full((200, 4), 77, dtype=torch.int32, device=kernel_device)
    out = buffer.T[:3, ::2]
    assert torch.equal(topk(scores, 100, out=out), reference.topk(scores, 100))
    out.fill_(77)
    assert (buffer == 77).all()


def test_little_scratch_changes_nothing(kernel_device, monkeypatch):
    seeded(0)
    scores = torch.randn(3, 9000, device=kernel_device)
    monkeypatch.setattr(launch, "SCRATCH_BYTES", 8000)  # Room for one row at a time.
    assert torch.equal(topk(scores, 100), reference.topk(scores, 100))


@pytest.mark.skipif(ON_GPU, reason="counts steps in the interpreter")
@pytest.mark.parametrize("kind", SCORE_KINDS)
def test_no_kind_of_scores_takes_many_steps(kind, monkeypatch):
    steps, count = [], threshold.quad_sums
    monkeypatch.setattr(threshold, "quad_sums", lambda tile: steps.append(1) or count(tile))
    seeded(0)
    topk(scores_of(kind, 1, 8192), 2048)
    assert 0 < len(steps) <= 24  # Halving the keys would take 32.


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "k"), [(1, MAX_K), (3, 16), (140, 2048)])
def test_the_longest_rows_fit_the_scratch_limit(rows, k):
    seeded(rows)
    scores = torch.randn(rows, MAX_COLUMNS, device="cuda").bfloat16()
    out = torch.empty(rows, k, dtype=torch.int32, device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    topk(scores, k, out=out)
    assert torch.cuda.max_memory_allocated() - before <= SCRATCH_BYTES
    assert torch.equal(out[-3:], reference.topk(scores[-3:], k))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4, 300])
def test_a_graph_replays_with_other_windows_and_the_same_bits(rows):
    seeded(rows)
    scores = scores_of("ties", rows, 70_000).cuda()
    ends = torch.zeros(rows, dtype=torch.int32, device="cuda")
    out = topk(scores, 2048, ends=ends)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        topk(scores, 2048, ends=ends, out=out)
    for longest in (70_000, 9000, 2050):
        ends.copy_(torch.randint(longest // 2, longest + 1, (rows,)))
        expected = reference.topk(scores, 2048, ends=ends)
        for _ in range(100):
            graph.replay()
            assert torch.equal(out, expected)
