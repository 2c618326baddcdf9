import pytest
import torch

from minimax_plugin import GateRoutePlan, gate_route, reference, route
from minimax_plugin.common.limits import SCORING_FUNCS

from ..inputs import NAN, seeded

ON_GPU = torch.cuda.is_available()
MODELS = {"M2": (3072, 256, 8), "M3": (6144, 128, 4)}
SIZES = (1, 2, 16, 17, 64, 129, 512, 513, 2048, 2049, 8192, 16_384)
"""On both sides of each change of tile."""


def gate(tokens, width, experts, device, dtype=torch.bfloat16, weight_dtype=torch.float32):
    hidden = torch.randn(tokens, width, device=device).to(dtype)
    return hidden, (torch.randn(experts, width, device=device) / width**0.5).to(weight_dtype)


def everything(hidden, weight, top_k, **options):
    logits = torch.full((len(hidden), len(weight)), NAN, device=hidden.device)
    return logits, *gate_route(hidden, weight, top_k, logits=logits, **options)


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("width", "experts"), [(1, 1), (200, 70), (1664, 33), *[(8192, 1024)] * ON_GPU])
def test_the_product_is_as_exact_as_fp32(device, dtype, weight_dtype, width, experts):
    seeded(0)
    hidden, weight = gate(600 if ON_GPU else 3, width, experts, device, dtype, weight_dtype)
    for some in (hidden[:2], hidden):
        assert (everything(some, weight, 1)[0] - some.double() @ weight.double().T).abs().max() < 1e-5


def test_no_bit_of_a_weight_or_a_value_is_lost(device):
    seeded(0)
    weight = torch.randn(40, 128, device=device)
    assert torch.equal(everything(torch.eye(128, device=device)[:16].bfloat16(), weight, 1)[0], weight.T[:16])
    hidden = torch.randn(3, 32, device=device).half()
    assert torch.equal(everything(hidden, torch.eye(32, device=device), 1)[0], hidden.float())


@pytest.mark.parametrize("scoring_func", SCORING_FUNCS)
def test_it_routes_as_route_does(device, scoring_func):
    seeded(0)
    hidden, weight = gate(6, 256, 48, device)
    weight[7] = weight[3]
    options = {"scoring_func": scoring_func, "scale": 2.0, "shared_experts": 1, "ids_dtype": torch.int64}
    options["bias"] = torch.zeros(48, device=device).index_fill_(0, torch.tensor([3, 7], device=device), 9)
    options["padding"] = torch.arange(6, device=device) == 1
    options["real_rows"] = torch.tensor([3, 2], device=device)
    logits, weights, ids = everything(hidden, weight, 4, **options)
    expected = route(logits, 4, **options)
    assert torch.equal(ids, expected[1])
    torch.testing.assert_close(weights, expected[0])
    assert ids[:, :2].tolist() == [[3, 7], [-1, -1], [3, 7], [3, 7], [3, 7], [-1, -1]]
    assert same((weights, ids), gate_route(hidden, weight, 4, **options))
    assert torch.equal(ids, reference.gate_route(hidden, weight, 4, **options)[1])


def test_a_batch_of_another_size_changes_no_bit(device):
    seeded(0)
    hidden, weight = gate(130, 1700, 8, device)
    whole = everything(hidden, weight, 2)
    for token in (0, 77, 129):
        assert same(
            everything(hidden[token : token + 1], weight, 2), (each[token : token + 1] for each in whole)
        )


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16])
def test_a_token_has_the_same_bits_at_every_place_eager_and_in_graphs(model, weight_dtype):
    seeded(0)
    width, experts, top_k = MODELS[model]
    pool, weight = gate(7, width, experts, "cuda", weight_dtype=weight_dtype)
    plan = GateRoutePlan(top_k)
    alone = [
        torch.cat(each) for each in zip(*(everything(row[None], weight, top_k) for row in pool), strict=True)
    ]
    assert (alone[0] - pool.double() @ weight.double().T).abs().max() < 1e-5
    for size in SIZES:
        hidden, logits = pool.new_zeros(size, width), weight.new_empty(size, experts, dtype=torch.float32)
        plan.run(hidden, weight, logits=logits, early_weight=True)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = plan.run(hidden, weight, logits=logits, early_weight=True)
        for shift in range(len(pool)):
            which = (torch.arange(size, device="cuda") + shift) % len(pool)
            hidden.copy_(pool[which])
            graph.replay()
            assert same((logits, *replayed), (each[which] for each in alone))
            assert same(everything(hidden, weight, top_k), (each[which] for each in alone))


def test_strides_change_no_bit(device):
    seeded(0)
    hidden, weight = gate(3, 256, 20, device)
    logits = torch.empty(20, 3, device=device).T
    strided = (torch.stack([each, each], -1)[..., 1] for each in (hidden, weight))
    assert same((logits, *gate_route(*strided, 2, logits=logits)), everything(hidden, weight, 2))


def test_garbage_stays_in_its_token_and_an_update_in_place_is_seen(device):
    seeded(0)
    hidden, weight = gate(3, 128, 16, device)
    before = everything(hidden, weight, 2)
    hidden[1, 5] = NAN
    after = everything(hidden, weight, 2)
    assert same((each[::2] for each in after), (each[::2] for each in before))
    assert (after[1][1].tolist(), after[2][1].tolist()) == ([0, 0], [0, 1])
    weight.mul_(2)
    assert torch.equal(everything(hidden, weight, 2)[0][::2], 2 * before[0][::2])


def test_no_tokens(device):
    assert gate_route(*gate(0, 8, 4, device), 2)[1].shape == (0, 2)


def test_torch_compile(device):
    seeded(0)
    torch.compiler.reset()
    compiled = torch.compile(
        everything, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for tokens in (2, 5):
        inputs = gate(tokens, 128, 16, device)
        assert same(compiled(*inputs, 2), everything(*inputs, 2))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"hidden": torch.zeros(3, 8)}, TypeError, "hidden must be torch.bfloat16 or torch.float16"),
        ({"weight": torch.zeros(4, 9)}, ValueError, "width=8"),
        ({"weight": torch.zeros(1025, 8)}, ValueError, "between 1 and 1024"),
        ({"logits": torch.zeros(3, 5)}, ValueError, "experts=4"),
        ({"logits": torch.zeros(6).as_strided((3, 4), (1, 1))}, ValueError, "its own memory"),
        ({"top_k": 5}, ValueError, "top_k must be between 1 and 4"),
        ({"bias": torch.zeros(3)}, ValueError, "experts=4"),
        ({"scale": 1e39}, ValueError, "scale must be finite in fp32"),
    ],
)
def test_bad_arguments(change, error, words):
    with pytest.raises(error, match=words):
        gate_route(
            **{"hidden": torch.zeros(3, 8).bfloat16(), "weight": torch.zeros(4, 8), "top_k": 2, **change}
        )
