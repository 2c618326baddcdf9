from unittest import mock

import pytest
import torch

from minimax_plugin import reference
from minimax_plugin.engines.core import token_topk
from minimax_plugin.engines.core.options import Choice
from minimax_plugin.engines.core.patching import Engine, PluginError
from minimax_plugin.engines.core.report import Report


class Installer(token_topk.TopkInstaller):
    part, hook = "topk", mock.Mock()


def accept(indexers, context=1000):
    report = Report(Engine("Pytest", "pytest", ()), Choice(("topk",)), None)
    Installer(None, report).install_all(indexers, "Theirs", context, "cpu")
    return report.rows()[-1]


def test_the_row():
    row = accept([token_topk.TokenIndexer(layer, 2048, False, None) for layer in (0, 1, 5)])
    assert tuple(vars(row).values()) == ("topk", "plugin", "0-1,5", "top 2048 tokens, in place of Theirs")


@pytest.mark.parametrize(
    ("k", "bypass", "context", "words"),
    [
        (8193, None, 1000, "in layer 3, it chooses more than 8,192"),
        (2048, "it passes by", 1000, "in layer 3, it passes by"),
        (2048, None, 2**21 + 1, "the context is 2,097,153 tokens"),
    ],
)
def test_what_it_cannot_serve_stops_the_start(k, bypass, context, words):
    with pytest.raises(PluginError, match=f"cannot install topk.*{words}"):
        accept([token_topk.TokenIndexer(3, k, False, bypass)], context)


@pytest.mark.parametrize("given", [False, True])
def test_a_batch_wider_than_one_call_takes(reference_device, monkeypatch, given):
    monkeypatch.setattr(token_topk, "MAX_COLUMNS", 200)
    monkeypatch.setattr(token_topk, "MAX_CONTEXT", 100)
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(500, 530, generator=generator)
    starts = torch.arange(500, dtype=torch.int32)
    ends = starts + torch.randint(0, 101, (500,), generator=generator, dtype=torch.int32)
    out = torch.full((500, 8), 999, dtype=torch.int32) if given else None
    ids = token_topk.select(scores, 8, starts, ends, out)
    assert torch.equal(out if given else ids, reference.topk(scores, 8, starts=starts, ends=ends))
