"""A second SGLang plugin, for the tests alone: M2's QK norm in torch, and a count of our router's calls."""

import os
from pathlib import Path


def register():
    from sglang.srt.models.minimax_m2 import MiniMaxM2QKRMSNorm

    from minimax_plugin.engines.sglang import router

    def normalise(self, q, k):
        def one(x, norm):
            wide = x.float()
            return (wide * (wide.square().mean(-1, keepdim=True) + self._eps).rsqrt() * norm.weight).to(
                x.dtype
            )

        return one(q, self._q_norm), one(k, self._k_norm)

    def counted(*args, route=router.route, **kwargs):
        with Path(os.environ["ROUTER_CALLS"]).open("a") as calls:
            calls.write(f"{os.getpid()}\n")
        return route(*args, **kwargs)

    MiniMaxM2QKRMSNorm.forward = normalise
    router.route = counted
