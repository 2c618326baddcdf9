"""Properties of the one order of scores, against a statement of it in plain Python."""

import math

import torch
from hypothesis import HealthCheck, given, settings, strategies as st

from minimax_plugin import route, topk

SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[
        HealthCheck.function_scoped_fixture,
        HealthCheck.differing_executors,
        HealthCheck.too_slow,
    ],
)
SCORES = st.floats(width=32) | st.sampled_from([0.0, -0.0, 1.0, math.inf, -math.inf, math.nan])
ROWS = st.lists(SCORES, min_size=1, max_size=90)
KS = st.sampled_from([1, 2, 3, 7, 65])


def best_first(row):
    return sorted(range(len(row)), key=lambda i: (True, 0, i) if math.isnan(row[i]) else (False, -row[i], i))


def chosen(row, k, device):
    return [i for i in topk(torch.tensor([row], device=device), k)[0].tolist() if i >= 0]


@SEEDED
@given(ROWS, KS)
def test_higher_first_then_the_lower_index_then_nans(device, row, k):
    assert chosen(row, k, device) == sorted(best_first(row)[:k])


@SEEDED
@given(ROWS, KS)
def test_a_larger_k_only_adds(device, row, k):
    assert set(chosen(row, k, device)) <= set(chosen(row, k + 1, device))


@SEEDED
@given(ROWS, ROWS, KS)
def test_a_window_is_chosen_from_as_if_alone(device, before, row, k):
    bounds = torch.tensor([[len(before)], [len(before) + len(row)]], device=device)
    ids = topk(torch.tensor([before + row + before], device=device), k, starts=bounds[0], ends=bounds[1])
    assert [i for i in ids[0].tolist() if i >= 0] == chosen(row, k, device)


@SEEDED
@given(st.lists(SCORES, min_size=40, max_size=40))
def test_the_router_has_the_same_order(device, bias):
    """A logit of -inf scores 0, so the bias is the whole score."""
    logits = torch.full((1, len(bias)), -math.inf, device=device)
    assert route(logits, 8, bias=torch.tensor(bias, device=device))[1][0].tolist() == best_first(bias)[:8]
