"""A server's log-probabilities against transformers' in fp32, on the same tokens."""

import copy
import tempfile
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from minimax_plugin.engines.transformers import apply
from minimax_plugin.formats import dequantize_checkpoint
from minimax_plugin.tools.tiny import tokenizer

from . import cases

CHUNK = 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_decode = tokenizer.build().decode
TOKEN_OF = {_decode([token]): token for token, plain in enumerate(tokenizer.spoken()) if plain}


def load_dequantized(folder):
    """In transformers, in fp32."""
    config = AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    loader = AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch)
        weights = dequantize_checkpoint(load_file(folder / "model.safetensors"))
        save_file(weights, f"{scratch}/model.safetensors", {"format": "pt"})
        return loader.from_pretrained(scratch, dtype=torch.float32).to(DEVICE)


class Judge:
    """Unpatched transformers. Where every score ties, our torch reference chooses: `topk` has no rule."""

    def __init__(self, name, folder):
        self.model = load_dequantized(folder)
        if name == "m3_tied":
            apply(self.model, "minimax:indexer")
        last_tokens = [len(prompt) - 1 for prompt in cases.PROMPTS]
        stops = sorted({*range(CHUNK, last_tokens[-1], CHUNK), *last_tokens})
        cache, text, self.caches = None, [], []
        for start, stop in zip([0, *stops], stops, strict=False):
            logprobs, cache = self.logprobs(cases.TEXT[start : stop + 1], cache)
            text.append(logprobs)
            if stop in last_tokens:
                self.caches.append(copy.deepcopy(cache))
        self.text = torch.cat(text)

    @torch.no_grad()
    @mock.patch("minimax_plugin.ops.select_blocks.runs_kernels", mock.Mock(return_value=False))
    def logprobs(self, tokens, cache):
        """Of each token after the first."""
        tokens = torch.tensor(tokens, device=DEVICE)
        result = self.model(tokens[None, :-1], past_key_values=cache, use_cache=True)
        return result.logits[0].log_softmax(1).gather(1, tokens[1:, None])[:, 0].cpu(), result.past_key_values

    def prefill_errors(self, logprobs):
        return (torch.tensor(logprobs) - self.text).abs()

    def short_errors(self, record):
        """On the texts in which every block is chosen."""
        right = torch.cat([self.logprobs(text, None)[0] for text in cases.SHORT_TEXTS])
        return (torch.tensor(record["short"]).flatten() - right).abs()

    def decode_errors(self, continuations):
        errors = []
        for prompt, cache, said in zip(cases.PROMPTS, self.caches, continuations, strict=True):
            tokens = [prompt[-1], *(TOKEN_OF[token] for token in said["tokens"])]
            assert len(tokens) == 1 + cases.NEW_TOKENS
            errors.append(torch.tensor(said["logprobs"]) - self.logprobs(tokens, copy.deepcopy(cache))[0])
        return torch.cat(errors).abs()
