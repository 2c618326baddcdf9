"""A server on loopback that gives log-probabilities as vLLM and SGLang do. A character is a token.

Each value is a true one, plus rounding of the server's and the phase's own, plus a planted fault.
"""

import json
import random

from .fake_server import Fake, Handler

ROUNDING = {False: 0.02, True: 0.1}
"""By whether the token is past 2,048."""


class Scorer(Fake):
    def __init__(self, *args):
        super().__init__(*args)
        self.RequestHandlerClass, self.requests = ScoringHandler, []

    def logprob(self, tokens, at, phase):
        far, seed = at >= 2048, f"{at} {tokens[at - 1]} {tokens[at]}"
        rounding = {"exact": 0, "unsteady": 1}.get(self.fault, ROUNDING[far])
        faulty = {"activation": True, "blocks": far, "decode_blocks": far and phase == "decode"}
        size = 1.2 if faulty.get(self.fault) else rounding
        return -3 - random.Random(seed).random() + random.Random(f"{seed} {phase} {self.url}").gauss(0, size)


class ScoringHandler(Handler):
    def complete(self, request, fault):
        self.server.requests.append(request)
        prompt, count = request["prompt"], request["max_tokens"]
        ids = (
            [ord(each) + (fault == "other_tokens") for each in prompt] if isinstance(prompt, str) else prompt
        )
        if len(ids) + count > 20_480:
            return self.reply({"error": {"message": "the prompt is too long"}}, 400)
        if fault == "refuses" and {"logprobs", "ignore_eos"} & set(request):
            return self.reply({"detail": "unknown field"}, 422)
        if request.get("stream"):
            texts = ["a" * count] if fault == "one_piece" else "a" * count
            events = [{"choices": [{"index": 0, "text": text}]} for text in texts]
            events += [{"error": {"message": "out of memory"}}] if fault == "stream_error" else []
            return self.reply(
                "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
            )
        tokens = ids + random.Random(f"{len(ids)} {self.server.url}").choices(range(99), k=count)
        choice = {"index": 0, "text": "a" * count, "logprobs": None}
        if request.get("return_token_ids"):
            choice |= {"prompt_token_ids": ids, "token_ids": tokens[len(ids) :]}
        if request.get("logprobs") and fault != "ignores":
            echo = request.get("echo") and fault != "no_echo"
            first = max(1, len(ids) - 130) if echo else len(ids)
            values = [
                self.server.logprob(tokens, at, "prefill" if echo else "decode")
                for at in range(first, len(tokens))
            ]
            if fault == "nan" and count > 2:
                values[5] = float("nan")
            choice["logprobs"] = {
                "token_logprobs": [None, *[-1.0] * (first - 1), *values] if echo else values
            }
        return self.reply({"choices": [choice], "usage": {"prompt_tokens": len(ids)}})
