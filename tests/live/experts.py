"""A server's answers at the batch sizes that our expert kernels serve, against transformers in fp32.

The routed experts are a small part of the tiny models, so besides the mean error there is the share of a
fault, as in `activation.py`. The fault is that they give only part of their result.
"""

import contextlib
from typing import NamedTuple

import torch

from . import cases
from .faulty_experts import FACTOR
from .judge import DEVICE, TOKEN_OF, load_dequantized


class Verdict(NamedTuple):
    error: float
    share: float
    """0 if the routed experts are right, and 1 if they give `FACTOR` times their result."""


class Experts:
    def __init__(self, folder):
        self.model = load_dequantized(folder)

    @contextlib.contextmanager
    def faulty(self):
        with contextlib.ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if name.endswith(".experts"):
                    hooks.enter_context(module.register_forward_hook(lambda _, __, out: FACTOR * out))
            yield

    @torch.no_grad()
    def logprobs(self, tokens):
        """Of each token after the first."""
        tokens = torch.tensor(tokens, device=DEVICE)
        logits = self.model(tokens[None, :-1]).logits[0].float()
        return logits.log_softmax(1).gather(1, tokens[1:, None])[:, 0].cpu()

    def verdicts(self, record):
        """By the kind of batch."""
        found = {}
        for kind, answers in record["expert_batches"].items():
            texts = [
                [*prompt, *map(TOKEN_OF.get, said.get("tokens", ()))]
                for prompt, said in zip(cases.EXPERT_PROMPTS[kind], answers, strict=True)
            ]
            found[kind] = self._verdict(texts, [said["logprobs"] for said in answers])
        return found

    def _verdict(self, texts, served):
        def of_the_served_tokens():
            return torch.cat(
                [self.logprobs(text)[-len(said) :] for text, said in zip(texts, served, strict=True)]
            )

        right = of_the_served_tokens()
        with self.faulty():
            change = of_the_served_tokens() - right
        moved = torch.cat([torch.tensor(said) for said in served]) - right
        share = (moved / change)[change.abs() > change.abs().median()].median()
        return Verdict(moved.abs().mean().item(), share.item())
