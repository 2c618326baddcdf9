import random

import pytest
import torch

from minimax_plugin.runtime.overlap import OverlapCheck


def refused(out, other):
    tensors = {"out": out, "other": other}
    try:
        OverlapCheck(tensors, ["out"])({name: tensor.data_ptr() for name, tensor in tensors.items()})
    except ValueError:
        return True
    return False


def test_it_refuses_exactly_the_views_that_share_a_byte():
    rng, memory, verdicts = random.Random(0), torch.zeros(2048, dtype=torch.uint8), set()

    def view():
        axes = range(rng.randint(1, 3))
        shape, strides = [rng.randint(0, 4) for _ in axes], [rng.randint(0, 24) for _ in axes]
        typed = memory.view(rng.choice([torch.uint8, torch.int16, torch.int32]))
        return typed.as_strided(shape, strides, rng.randint(0, 12))

    def bytes_of(tensor):
        places = torch.arange(2048).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return {
            place * tensor.itemsize + n for place in places.flatten().tolist() for n in range(tensor.itemsize)
        }

    for _ in range(2000):
        out, other = view(), view()
        verdicts.add(verdict := refused(out, other))
        assert verdict == bool(bytes_of(out) & bytes_of(other))
    assert verdicts == {False, True}


@pytest.mark.parametrize(("first_column", "overlaps"), [(2048, False), (2047, True), (2305, True)])
def test_slices_of_one_large_projection(first_column, overlaps):
    fused = torch.empty(8192 * 4352 + 4352, dtype=torch.bfloat16)
    query, out = (fused.as_strided((8192, 16, 128), (4352, 128, 1), start) for start in (0, first_column))
    assert refused(out, query) == overlaps
