"""How much of a wrong activation is in a server's log-probabilities.

The routed experts are a small part of the tiny M3, so a wrong activation in them alone barely moves the mean
error. But each fault moves each token in its own way, and rounding does not follow that pattern.
"""

import math
from functools import partial

import torch

from minimax_plugin import SwigluParams, reference
from minimax_plugin.engines.transformers import targets

from . import cases
from .judge import DEVICE, TOKEN_OF, load_dequantized

FAULTS = {
    "plain SiLU": SwigluParams(1.0, 0.0, math.inf),
    "no alpha": SwigluParams(1.0, 1.0, 7.0),
    "no beta": SwigluParams(1.702, 0.0, 7.0),
    "no alpha or beta": SwigluParams(1.0, 0.0, 7.0),
    "no clamp": SwigluParams(1.702, 1.0, math.inf),
}
VISIBLE = 0.1


class Activations:
    """transformers in fp32 on dequantised weights: unpatched, and with each fault in the routed experts."""

    def __init__(self, folder):
        self.model = load_dequantized(folder)
        self.right, self.wrong = self._of_texts(), {}
        experts = [module for module in self.model.modules() if type(module).__name__ == targets.EXPERTS]
        for fault, params in FAULTS.items():
            for module in experts:
                vars(module)[targets.EXPERT_ACTIVATION] = partial(reference.swiglu_oai, params=params)
            self.wrong[fault] = self._of_texts()
        for module in experts:
            del vars(module)[targets.EXPERT_ACTIVATION]

    @torch.no_grad()
    def _logprobs(self, tokens):
        tokens = torch.tensor(tokens, device=DEVICE)
        return self.model(tokens[None, :-1]).logits[0].log_softmax(1).gather(1, tokens[1:, None])[:, 0].cpu()

    def _of_texts(self):
        return torch.cat([self._logprobs(text) for text in cases.SHORT_TEXTS])

    def errors(self, record):
        """The mean absolute ones, of prefill and of decode."""
        said = record["decoded"]
        decoded = self._logprobs([*cases.SHORT_PROMPT, *map(TOKEN_OF.get, said["tokens"])])[
            -cases.DECODED_TOKENS :
        ]
        pairs = ((record["short"], self.right), (said["logprobs"], decoded))
        return tuple((torch.tensor(served).flatten() - right).abs().mean().item() for served, right in pairs)

    def shares(self, record):
        """For each fault, 0 if the server is right and 1 if it has that fault.

        The median of served change over faulty change, on the half of the tokens that the fault moves most.
        A fault far below the server's rounding is left out: there, both only flip the same near ties.
        """
        moved, shares = torch.tensor(record["short"]).flatten() - self.right, {}
        for fault, wrong in self.wrong.items():
            change = wrong - self.right
            if change.abs().mean() > VISIBLE * moved.abs().mean():
                shares[fault] = (moved / change)[change.abs() > change.abs().median()].median().item()
        return shares
