import pytest
import torch

from minimax_plugin import reference, topk

from ..inputs import INF, NAN, SCORE_KINDS, SEEDS, padded, scores_of, seeded


def one_row(values, k, device, **options):
    options = {name: torch.tensor([value], device=device) for name, value in options.items()}
    return topk(torch.as_tensor(values, dtype=torch.float32)[None].to(device), k, **options)[0].tolist()


@pytest.mark.parametrize(("columns", "k"), [(16384, 64), (32768, 16), (32768, 2048)])
def test_scores_one_bit_apart(device, columns, k):
    assert one_row(1 + torch.arange(columns) * 2.0**-23, k, device) == list(range(columns - k, columns))


@pytest.mark.parametrize("k", [16, 100])
@pytest.mark.parametrize("columns", [129, 300, 4097, 9000])
def test_equal_scores_give_the_lowest_indices(device, columns, k):
    assert one_row(torch.ones(columns), k, device) == list(range(k))


def test_ties_far_apart(device):
    scores = torch.zeros(9000)
    scores[::500] = 1
    assert one_row(scores, 16, device) == list(range(0, 8000, 500))
    assert one_row(scores, 118, device) == [*range(101), *range(500, 9000, 500)]


def test_nans_of_both_signs_tie_last(device):
    scores = torch.tensor([NAN, -NAN] * 2048)
    scores[[5, 900]] = torch.tensor([-3.0, 2.0])
    assert one_row(scores, 4, device) == [0, 1, 5, 900]
    assert one_row(scores, 100, device) == [*range(99), 900]
    assert one_row([NAN, -INF, NAN], 1, device) == [1]


def test_zeros_of_both_signs_tie(device):
    assert one_row([-1, -0.0, 0.0, -0.0], 2, device) == [1, 2]
    assert one_row([0.0, 1e-45, -1e-45], 1, device) == [1]


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        ({"starts": 2, "ends": 5}, [0, 1, 2, -1]),
        ({"starts": 1}, [0, 2, 3, 4]),
        ({"ends": 2}, [0, 1, -1, -1]),
        ({"starts": -(2**40), "ends": 2**40}, [0, 1, 3, 5]),
        ({"starts": 4, "ends": 2}, [-1] * 4),
        ({"starts": 9}, [-1] * 4),
    ],
)
def test_windows(device, window, expected):
    assert one_row([9, 9, 1, 5, 3, 9], 4, device, **window) == expected


def test_a_window_shorter_than_a_large_k(device):
    assert one_row([9, 9, 1, 5, 3, 9], 100, device, starts=2, ends=5) == padded([0, 1, 2], 100)


@pytest.mark.parametrize("seed", [*SEEDS, *range(1000, 1012)])
def test_kernel_equals_reference(kernel_device, seed, monkeypatch):
    rng = seeded(seed)
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    columns = rng.choice([2, 17, 64, 65, 256, 257, 1000, 1024, 1025, 4099, 8190, 16384, 16400, 33000])
    k = rng.choice([1, 4, 15, 16, 16, 17, 64])
    scores = torch.cat([scores_of(kind, 1, columns, dtype) for kind in SCORE_KINDS]).to(kernel_device)
    if seed % 3 == 0:
        scores = scores.T.contiguous().T
    windows = {}
    if seed % 2:
        windows["starts"] = torch.randint(-3, columns // 2 + 1, (len(scores),), device=kernel_device)
        windows["ends"] = torch.randint(columns // 3, columns + 3, (len(scores),), device=kernel_device)
    expected = reference.topk(scores, k, **windows)
    assert torch.equal(topk(scores, k, **windows), expected)
    if kernel_device == "cuda":  # So few rows have a method of their own there.
        monkeypatch.setattr("minimax_plugin.kernels.topk.row.FEW_ROWS_PER_SM", 0)
        assert torch.equal(topk(scores, k, **windows), expected)


def test_a_window_that_touches_fewer_groups_than_k(kernel_device):
    seeded(0)
    scores, starts = torch.randn(2, 257, device=kernel_device), torch.tensor([15, 12], device=kernel_device)
    assert torch.equal(topk(scores, 64, starts=starts), reference.topk(scores, 64, starts=starts))


def test_out_is_written_in_place_and_scores_are_not(device):
    scores = torch.tensor([[1.0, 3, 2], [5, 4, 6]], device=device)
    before = scores.clone()
    buffer = torch.full((2, 5), 77, dtype=torch.int32, device=device)
    out = buffer[:, 1:5:2]
    assert topk(scores, 2, out=out) is out
    assert buffer.tolist() == [[77, 1, 77, 2, 77], [77, 0, 77, 2, 77]]
    assert torch.equal(scores, before)


def test_empty_shapes(device):
    assert topk(torch.empty(0, 5, device=device), 2).shape == (0, 2)
    assert topk(torch.empty(1, 0, device=device), 2).tolist() == [[-1, -1]]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"scores": [[1.0]]}, TypeError, "scores must be a tensor"),
        ({"scores": torch.zeros(4)}, ValueError, r"scores must have shape \[rows, columns\]"),
        ({"scores": torch.zeros(2, 4).double()}, TypeError, "scores must be torch.float32"),
        ({"k": 0}, ValueError, "k must be at least 1"),
        ({"k": 8193}, ValueError, "k must be at most 8192, got 8193"),
        ({"scores": torch.zeros(2, 1).expand(2, 2**22 + 1)}, ValueError, "at most 4194304 columns"),
        ({"k": 2.0}, TypeError, "k must be an int"),
        ({"starts": torch.zeros(3).int()}, ValueError, "starts must have shape .rows=2"),
        ({"ends": torch.zeros(2)}, TypeError, "ends must be torch.int32"),
        ({"ends": torch.zeros(2, device="meta").int()}, ValueError, "ends must be on cpu"),
        ({"out": torch.zeros(2, 3).int()}, ValueError, "out must have shape .rows=2, k=2"),
        ({"out": torch.zeros(1, 2).int().expand(2, 2)}, ValueError, "out must have its own memory"),
    ],
)
def test_bad_arguments(change, error, words):
    with pytest.raises(error, match=words):
        topk(**{"scores": torch.zeros(2, 4), "k": 2, **change})


@pytest.mark.gpu
@pytest.mark.parametrize("k", [16, 2048])
def test_over_8_gib_and_65535_rows(k):
    scores = torch.zeros(140_000, 16384, device="cuda")
    scores[-1] = torch.randn(16384)
    ids = topk(scores, k)
    assert torch.equal(ids[-1:], reference.topk(scores[-1:], k))
    assert (ids[:-1] == torch.arange(k, device="cuda")).all()
