import pytest
import torch

from minimax_plugin import reference, route
from minimax_plugin.common.limits import SCORING_FUNCS

from ..inputs import INF, NAN, SEEDS, scores_of, seeded


def test_bias_steers_but_does_not_weigh_and_scale_applies_once(device):
    logits, bias = torch.tensor([[2.0, 1, 0, -1]], device=device), torch.tensor([0.0, 0, 0, 1], device=device)
    weights, ids = route(logits, 2, bias=bias, scale=2)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    assert ids.tolist() == [[3, 0]]
    assert weights[0].tolist() == pytest.approx([0.4678306, 1.5321694], rel=1e-6)


@pytest.mark.parametrize("scoring_func", SCORING_FUNCS)
def test_a_row_of_nans_gets_distinct_experts(device, scoring_func):
    weights, ids = route(torch.full((1, 256), NAN, device=device), 8, scoring_func=scoring_func)
    assert ids.tolist() == [list(range(8))]
    assert weights.tolist() == [[0] * 8]


def test_underflow_gives_zero_weights(device):
    weights, ids = route(torch.full((1, 256), -200.0, device=device), 8)
    assert ids.tolist() == [list(range(8))]
    assert weights.tolist() == [[0] * 8]


def test_bias_keeps_fp32(device):
    bias = 8 + torch.arange(256, device=device) * 1e-4
    _, ids = route(torch.zeros(1, 256, dtype=torch.bfloat16, device=device), 8, bias=bias)
    assert ids.tolist() == [list(range(255, 247, -1))]


@pytest.mark.parametrize("scoring_func", SCORING_FUNCS)
@pytest.mark.parametrize("renormalize", [True, False])
def test_any_bits_give_distinct_ids_and_finite_weights(device, scoring_func, renormalize):
    seeded(0)
    logits = torch.cat([scores_of(kind, 6, 40) for kind in ("bits", "special")]).to(device)
    logits[0] = -INF
    weights, ids = route(logits, 8, scoring_func=scoring_func, bias=logits[-1], renormalize=renormalize)
    assert weights.isfinite().all()
    assert all(len(set(row)) == 8 and set(row) <= set(range(40)) for row in ids.tolist())


@pytest.mark.parametrize("seed", SEEDS)
def test_kernel_equals_reference(kernel_device, seed):
    rng = seeded(seed)
    experts, top_k = rng.choice([(1, 1), (5, 5), (100, 3), (128, 4), (256, 8), (256, 8), (1024, 20)])
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16])
    logits = torch.cat([scores_of("normal", 6, experts, dtype) * 4, scores_of("ties", 3, experts, dtype)])
    logits[0, ::3] = NAN
    logits = (logits.T.contiguous().T if seed % 4 == 0 else logits).to(kernel_device)
    bias = (torch.randint(3, (experts,)) / 8).to(kernel_device) if seed % 2 else None
    scoring_func = SCORING_FUNCS[seed % 3]
    options = {"scoring_func": scoring_func, "bias": bias, "renormalize": seed % 5 > 0, "scale": 2.5}
    weights, ids = route(logits, top_k, **options)
    expected_weights, expected_ids = reference.route(logits, top_k, **options)

    # Ids may differ only where unequal inputs give scores within 1e-5 of each other.
    biased = reference.expert_scores(logits, scoring_func) + (0 if bias is None else bias)
    for token, slot in (ids != expected_ids).nonzero().tolist():
        ours, theirs = ids[token, slot], expected_ids[token, slot]
        assert logits[token, ours] != logits[token, theirs]
        assert biased[token, ours].item() == pytest.approx(biased[token, theirs].item(), rel=1e-5)
    same = (ids == expected_ids).all(1)
    assert same.sum() >= 3
    torch.testing.assert_close(weights[same], expected_weights[same], rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("scoring_func", SCORING_FUNCS)
def test_a_token_gets_the_same_bits_in_any_batch(device, scoring_func):
    seeded(0)
    logits = torch.randn(3000 if device == "cuda" else 9, 257, device=device)[:, 1:]
    together = route(logits, 8, scoring_func=scoring_func)
    alone = route(logits[5:6].clone(), 8, scoring_func=scoring_func)
    assert all(torch.equal(many[5:6], one) for many, one in zip(together, alone, strict=True))


def test_what_the_engines_need(device):
    logits = torch.tensor([[0.0, 2, 1]], device=device).expand(6, 3)
    weights, ids = route(
        logits,
        1,
        scale=2,
        padding=torch.tensor([0, 1, 0, 0, 0, 0], dtype=torch.bool, device=device),
        real_rows=torch.tensor([3, 1], device=device),
        shared_experts=2,
        shared_weight=0.5,
        ids_dtype=torch.int64,
    )
    live = [True, False, True, True, False, False]
    assert ids.dtype == torch.int64
    assert ids.tolist() == [[1, 3, 4] if row else [-1] * 3 for row in live]
    torch.testing.assert_close(weights.cpu(), torch.tensor(live)[:, None] * torch.tensor([2, 0.5, 0.5]))


def test_no_tokens(device):
    assert [part.shape for part in route(torch.empty(0, 8, device=device), 2)] == [(0, 2), (0, 2)]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"logits": torch.zeros(2, 1025)}, ValueError, "experts in logits must be between 1 and 1024"),
        ({"logits": torch.zeros(2, 4).int()}, TypeError, "logits must be"),
        ({"top_k": 5}, ValueError, "top_k must be between 1 and 4"),
        ({"scoring_func": "tanh"}, ValueError, "sigmoid, softmax, sqrtsoftplus, got 'tanh'"),
        ({"bias": torch.zeros(3)}, ValueError, "bias must have shape .experts=4"),
        ({"scale": NAN}, ValueError, "scale must be finite"),
        ({"scale": None}, TypeError, "scale must be a number"),
        ({"padding": torch.zeros(2)}, TypeError, "padding must be torch.bool"),
        ({"real_rows": torch.zeros(3).int()}, ValueError, "equal slots"),
        ({"ids_dtype": torch.int16}, TypeError, "ids_dtype"),
    ],
)
def test_bad_arguments(change, error, words):
    with pytest.raises(error, match=words):
        route(**{"logits": torch.zeros(2, 4), "top_k": 2, **change})
