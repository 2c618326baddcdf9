"""The reference is what everything else is held to, so it is held to the contract in plain Python."""

import math

import pytest
import torch

from minimax_plugin import reference

from .inputs import NAN, SCORE_KINDS, make_batch, padded, scores_of, seeded


def best_first(values, among):
    return sorted(among, key=lambda i: (1, 0, i) if math.isnan(values[i]) else (0, -values[i], i))


@pytest.mark.parametrize("kind", SCORE_KINDS)
def test_topk(kind):
    rng = seeded(0)
    scores = scores_of(kind, 20, 50)
    starts, ends = ([rng.randint(-5, 55) for _ in scores] for _ in range(2))
    got = reference.topk(scores, 7, starts=torch.tensor(starts), ends=torch.tensor(ends)).tolist()
    for row, start, end, ids in zip(scores.tolist(), starts, ends, got, strict=True):
        window = row[max(start, 0) : max(end, 0)]
        assert ids == padded(sorted(best_first(window, range(len(window)))[:7]), 7)


@pytest.mark.parametrize(("init", "local"), [(0, 1), (1, 2), (0, 0), (2, 2)])
def test_select_blocks(init, local):
    seeded(1)
    batch = make_batch([(3, 1025), (2, 513), (3, 1)], "cpu", heads=2, dim=4)
    batch.key_pages[batch.block_table[0, 2]] = NAN
    batch.key_pages[batch.block_table[0, 3], :100] = NAN
    got = batch.expected(top_k=4, init_blocks=init, local_blocks=local).tolist()
    tokens = [(0, 1022), (0, 1023), (0, 1024), (1, 511), (1, 512), (2, -2), (2, -1), (2, 0)]
    for (request, position), query, ids in zip(tokens, batch.query.float(), got, strict=True):
        blocks = range(position // 128 + 1)
        keys = batch.key_pages[batch.block_table[request, : len(blocks)]].float().flatten(0, 1)
        forced = {b for b in blocks if b < init or b >= len(blocks) - local}
        for head in range(2):
            products = (keys[: position + 1] @ query[head]).tolist()
            scores = [max((p for p in products[b * 128 :][:128] if p == p), default=NAN) for b in blocks]
            rest = best_first(scores, set(blocks) - forced)[: 4 - len(forced)]
            assert ids[head] == padded(sorted([*forced, *rest]), 4)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("sigmoid", torch.sigmoid),
        ("softmax", lambda x: x.softmax(-1)),
        ("sqrtsoftplus", lambda x: torch.nn.functional.softplus(x).sqrt()),
    ],
)
def test_expert_scores(name, function):
    logits = torch.linspace(-30, 30, 121)[None]
    torch.testing.assert_close(reference.expert_scores(logits, name), function(logits), rtol=2e-6, atol=0)
