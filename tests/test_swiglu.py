from types import SimpleNamespace

import pytest
import torch

from minimax_plugin import SwigluParams, resolve_swiglu
from minimax_plugin.swiglu import SwigluConflictWarning

pytestmark = pytest.mark.filterwarnings("error")
MODEL = {"swiglu_alpha": 1.702, "swiglu_limit": 7}


@pytest.mark.parametrize(
    ("quant", "model", "values", "sources"),
    [
        (None, MODEL, (1.702, 1, 7), "model default model"),
        (None, {"text_config": MODEL}, (1.702, 1, 7), "model default model"),
        ({"gemm1_alpha": 2, "gemm1_clamp_limit": "3.0"}, None, (2, 1, 3), "quant default quant"),
        ({"swiglu_alpha": 2}, {"swiglu_limit": 7, "swiglu_beta": 0.5}, (2, 0.5, 7), "quant model model"),
        ({"gemm1_beta": 0.0}, MODEL, (1.702, 0, 7), "model quant model"),
        ({"gemm1_clamp_limit": 0.0, "gemm1_alpha": None}, MODEL, (1.702, 1, 7), "model default model"),
        ({"gemm1_clamp_limit": 0.0, "swiglu_limit": 7.0}, MODEL, (1.702, 1, 7), "model default quant"),
        ({"gemm1_alpha": torch.full((8,), 1.702)}, MODEL, (1.702, 1, 7), "quant default model"),
    ],
)
@pytest.mark.parametrize("as_objects", [False, True])
def test_each_field_is_settled_by_itself(quant, model, values, sources, as_objects):
    params = resolve_swiglu(*(SimpleNamespace(**c) if c and as_objects else c for c in (quant, model)))
    assert (params.alpha, params.beta, params.clamp) == pytest.approx(values)
    assert params.source == dict(zip(("alpha", "beta", "clamp"), sources.split(), strict=True))


def test_a_conflict_warns_and_the_quant_config_wins():
    with pytest.warns(
        SwigluConflictWarning, match=r"clamp is 10\.0 in the quant config and 7\.0 in the model"
    ):
        assert resolve_swiglu({"gemm1_clamp_limit": 10}, MODEL).clamp == 10


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (None, "gemm1_alpha .* swiglu_alpha"),
        ({"swiglu_alpha": 1, "swiglu_limit": 0}, "gemm1_clamp_limit .* swiglu_limit"),
        ({**MODEL, "swiglu_limit": -7}, "swiglu_limit must be above 0"),
        ({**MODEL, "swiglu_alpha": float("nan")}, "swiglu_alpha must be finite"),
        ({**MODEL, "swiglu_beta": True}, "swiglu_beta must be a number"),
        ({**MODEL, "swiglu_alpha": torch.tensor([1.0, 2.0])}, "swiglu_alpha must be one number"),
    ],
)
def test_errors_name_the_keys(model, words):
    with pytest.raises(ValueError, match=words):
        resolve_swiglu(None, model)


def test_params_made_directly_are_checked():
    with pytest.raises(ValueError, match="clamp must be above 0"):
        SwigluParams(1.702, 1, 0)
