"""Batches for the `experts` part, and how far two results for one are apart."""

import torch

from minimax_plugin.engines.core.expert_layer import ExpertLayer


def batch(tokens, stored, device, slots=2):
    """Hidden states, weights and ids."""
    generator = torch.Generator().manual_seed(tokens)
    hidden = torch.randn(tokens, stored.hidden, generator=generator, dtype=torch.float32).bfloat16()
    weights, ids = torch.rand(tokens, stored.count, generator=generator, dtype=torch.float32).topk(slots)
    return hidden.to(device), weights.to(device), ids.int().to(device)


def error(result, expected):
    return ((result.float() - expected.float()).norm() / expected.float().norm()).item()


def count_our_calls(monkeypatch):
    """The list to which each call of our kernels adds its number of tokens."""
    calls, run = [], ExpertLayer.run

    def counted(layer, hidden, *others, **tensors):
        calls.append(len(hidden))
        return run(layer, hidden, *others, **tensors)

    monkeypatch.setattr(ExpertLayer, "run", counted)
    return calls


def replayed(function, *inputs):
    """The result of a CUDA graph that was captured on other values."""
    static, graph = [torch.zeros_like(each) for each in inputs], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*static)
    for buffer, values in zip(static, inputs, strict=True):
        buffer.copy_(values)
    graph.replay()
    return result.clone()
