"""A caller's mistake gets an error or the right ids. `test_select_blocks.py` has bounds that are too low."""

import pytest
import torch

from minimax_plugin import Layout, Requests, SelectBlocksPlan

from ..inputs import make_batch, seeded

INPUTS = ["query", "key_pages", "block_table", "seq_lens", "query_start"]


def at_the_start(memory, tensor):
    return memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.fixture
def batch(device):
    seeded(0)
    return make_batch([(2, 500)], device, dim=32)


@pytest.mark.parametrize("written", ["out", "scratch"])
@pytest.mark.parametrize("name", INPUTS)
def test_an_output_on_top_of_an_input_is_refused_before_anything_is_written(batch, written, name):
    memory = torch.zeros(2**16, dtype=torch.uint8, device=batch.query.device)
    output = at_the_start(memory, batch.expected(top_k=2)) if written == "out" else memory
    batch = batch.but(**{name: at_the_start(memory, getattr(batch, name))})
    before = memory.clone()
    with pytest.raises(ValueError, match=f"{written} must not overlap {name} in memory"):
        batch.ids(top_k=2, **{written: output})
    assert torch.equal(memory, before)


def test_each_run_checks_that_out_lies_outside_the_scratch(batch):
    requests = Requests(batch.block_table, batch.seq_lens, batch.query_start)
    plan = SelectBlocksPlan(requests, layout=Layout.TOKEN_MAJOR, top_k=2)
    memory = torch.zeros(68, dtype=torch.int32, device=batch.query.device)
    scratch, beside, inside = memory[:64], memory[64:].view(2, 1, 2), memory[16:20].view(2, 1, 2)
    plan.run(batch.query, batch.key_pages, out=beside, scratch=scratch)
    assert torch.equal(beside, batch.expected(top_k=2))
    with pytest.raises(ValueError, match="out must not overlap scratch in memory"):
        plan.run(batch.query, batch.key_pages, out=inside, scratch=scratch)


@pytest.mark.parametrize("name", ["requests", "layout", "selection", "top_k"])
def test_a_plan_cannot_be_reassigned(batch, name):
    requests = Requests(batch.block_table, batch.seq_lens, batch.query_start)
    plan = SelectBlocksPlan(requests, layout=Layout.TOKEN_MAJOR, top_k=2)
    plan.run(batch.query, batch.key_pages)
    with pytest.raises(AttributeError, match=name):
        setattr(plan, name, None)
    assert plan.requests is requests
    assert plan.layout is Layout.TOKEN_MAJOR
