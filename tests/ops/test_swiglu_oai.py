import pytest
import torch

from minimax_plugin import SwigluParams, reference, swiglu_oai

from ..inputs import NAN, seeded

M3 = SwigluParams(1.702, 1, 7)
GATE_AND_UP = torch.tensor([[1.0, 10, -2, -10], [0, 10, -9, 1]])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (M3, [0.8457958, 55.999625, 0.3860483, -8.1159e-07]),
        (SwigluParams(1, 0, 7), [0, 48.955358, 1.6688409, -4.5398e-04]),
        (SwigluParams(1, 0, float("inf")), [0, 99.99546, 2.1456526, -4.5398e-04]),
    ],
)
def test_known_values(device, interleaved, params, expected):
    x = (GATE_AND_UP.T if interleaved else GATE_AND_UP).flatten().to(device)
    assert swiglu_oai(x, params, interleaved=interleaved).tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("interleaved", [False, True])
def test_kernel_equals_reference(kernel_device, dtype, interleaved):
    seeded(0)
    x = (torch.randn(2, 3, 4200, device=kernel_device) * 6).to(dtype)[..., ::2]
    x[0, 0, 0] = x[1, 1, -1] = NAN
    got = swiglu_oai(x, M3, interleaved=interleaved)
    assert got.isnan().sum() == 2
    expected = reference.swiglu_oai(x, M3, interleaved=interleaved)
    rounding = max(torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(got, expected, rtol=rounding, atol=1e-7, equal_nan=True)


def test_no_rows(device):
    assert swiglu_oai(torch.empty(0, 8, device=device), M3).shape == (0, 4)


def test_bad_arguments():
    with pytest.raises(ValueError, match="even size"):
        swiglu_oai(torch.zeros(2, 5), M3)
    with pytest.raises(TypeError, match="params must be"):
        swiglu_oai(torch.zeros(2, 4), (1.702, 1, 7))
