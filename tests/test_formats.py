"""Each format against values worked out from its definition, and against its own quantiser."""

import pytest
import torch

from minimax_plugin import formats
from minimax_plugin.formats import awq, fp8_block, fp8_channel, gptq, int4, mxfp4, mxfp8, nvfp4

ERRORS = {
    fp8_block: 0.03,
    fp8_channel: 0.03,
    mxfp8: 0.03,
    nvfp4: 0.1,
    mxfp4: 0.13,
    int4: 0.1,
    gptq: 0.13,
    awq: 0.11,
}
each_format = pytest.mark.parametrize("form", ERRORS, ids=lambda form: form.__name__.rpartition(".")[2])


def e4m3(rows):
    return torch.tensor(rows, dtype=torch.float32).to(torch.float8_e4m3fn)


def uint8(rows):
    return torch.tensor(rows, dtype=torch.uint8)


def int32(rows):
    return torch.tensor(rows).to(torch.int32)


@each_format
@pytest.mark.parametrize("size", [1e-4, 1.0, 300.0])
def test_a_matrix_comes_back_within_the_formats_rounding(form, size):
    weight = size * torch.randn(256, 384, generator=torch.Generator().manual_seed(0))
    stored = form.quantize(weight)
    assert torch.equal(formats.dequantize(stored), form.dequantize(stored))
    assert 0 < (form.dequantize(stored) - weight).norm() / weight.norm() < ERRORS[form]


@each_format
def test_zeros_stay_zeros(form):
    weight = torch.zeros(256, 256)
    assert torch.equal(formats.dequantize(form.quantize(weight)), weight)
    weight[0, 0] = 3
    assert formats.dequantize(form.quantize(weight)).count_nonzero() == 1


@pytest.mark.parametrize(("rows", "block"), [(256, 128), (192, 128), (192, 64), (384, 128), (5, 1)])
def test_the_size_of_a_block_follows_from_the_shapes(rows, block):
    scales = torch.arange(1.0, -(-rows // block) + 1)[:, None] * torch.tensor([1.0, 4.0])
    found = formats.dequantize({"weight": e4m3([[1] * 256] * rows), "weight_scale_inv": scales})
    assert found.sum(1).tolist() == [640 * (1 + row // block) for row in range(rows)]


def test_one_scale_for_a_whole_matrix():
    stored = {"weight": e4m3([[1, -2, 3]] * 3), "weight_scale": torch.tensor(0.5)}
    assert formats.dequantize(stored).tolist() == [[0.5, -1, 1.5]] * 3


def test_mx_scales_are_powers_of_two_with_a_bias_of_127():
    stored = {"weight": e4m3([[1.5] * 64]), "weight_scale_inv": uint8([[127, 124]])}
    assert formats.dequantize(stored)[0, 31:33].tolist() == [1.5, 1.5 / 8]
    stored = {"weight_packed": uint8([[0xF1] * 16]), "weight_scale": uint8([[129]])}
    assert formats.dequantize(stored)[0, :2].tolist() == [2, -24]


@pytest.mark.parametrize("global_scale", [{"weight_scale_2": 0.25}, {"weight_global_scale": 4.0}])
def test_nvfp4_has_its_first_value_in_the_low_bits(global_scale):
    stored = {
        "weight": uint8([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]]),
        "weight_scale": e4m3([[8]]),
    }
    stored |= {name: torch.tensor(value) for name, value in global_scale.items()}
    assert formats.dequantize(stored).tolist() == [[0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]]


def test_nvfp4_saturates_at_its_calibrated_range():
    assert nvfp4.dequantize(nvfp4.quantize(torch.full((1, 16), -9.0), largest=2)).tolist() == [[-2] * 16]


def test_int4_with_and_without_zero_points():
    stored = {"weight_packed": int32([[0x76543210]] * 8), "weight_scale": torch.full((8, 1), 2.0)}
    assert formats.dequantize(stored)[0].tolist() == [-16, -14, -12, -10, -8, -6, -4, -2]
    stored["weight_zero_point"] = int32([[0x76543210]])
    assert formats.dequantize(stored)[:, 7].tolist() == [14, 12, 10, 8, 6, 4, 2, 0]


def test_awq_interleaves_its_rows():
    stored = {"qweight": int32([[0x75316420]]), "qzeros": int32([[0x11111111]]), "scales": torch.ones(1, 8)}
    assert formats.dequantize(stored)[:, 0].tolist() == [-1, 0, 1, 2, 3, 4, 5, 6]


def test_what_is_in_no_known_format_is_named():
    with pytest.raises(formats.UnknownFormat, match="weight in int8, weight_scale in float32"):
        formats.dequantize({"weight": torch.ones(2, 2, dtype=torch.int8), "weight_scale": torch.ones(2, 1)})
    with pytest.raises(formats.UnknownFormat, match="rotation"):
        formats.dequantize({**mxfp4.quantize(torch.ones(1, 32)), "rotation": torch.ones(1)})
    with pytest.raises(formats.UnknownFormat, match="not symmetric"):
        formats.dequantize({**gptq.quantize(torch.ones(8, 128)), "qzeros": int32([[0x77777773]])})
    with pytest.raises(ValueError, match="rows of 48 values are no whole groups of 32"):
        mxfp8.quantize(torch.ones(1, 48))
