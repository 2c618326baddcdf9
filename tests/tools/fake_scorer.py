"""A server on loopback that gives log-probabilities as vLLM and SGLang do. A character is a token.

Each value is a true one, plus rounding of the server's and the phase's own, plus a planted fault.
"""

import random

from .fake_server import Fake, Handler, events

ROUNDING = {False: 0.02, True: 0.1}
"""By whether the token is past 2,048."""


class Scorer(Fake):
    def __init__(self, *args):
        super().__init__(*args)
        self.RequestHandlerClass, self.requests = ScoringHandler, []

    def logprob(self, tokens, at, phase):
        if self.fault.startswith("always:"):
            return float(self.fault.removeprefix("always:"))
        far, seed = at >= 2048, f"{at} {tokens[at - 1]} {tokens[at]}"
        rounding = {"exact": 0, "unsteady": 1}.get(self.fault, ROUNDING[far])
        faulty = {"activation": True, "blocks": far, "decode_blocks": far and phase == "decode"}
        size = 1.2 if faulty.get(self.fault.partition("+")[0]) else rounding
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
            return self.stream(count, fault.rpartition("+")[2])
        if fault == f"nan_400_{'prefill' if request.get('echo') else 'decode'}" and request.get("logprobs"):
            return self.reply({"error": {"message": "Out of range float values are not JSON compliant"}}, 400)
        if fault == "short_samples" and count > 8:
            count = 8
        tokens = ids + random.Random(f"{len(ids)} {self.server.url}").choices(range(99), k=count)
        choice = {"index": 0, "text": "a" * count, "logprobs": None, "finish_reason": "length"}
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

    def stream(self, count, fault):
        """A fault `after_8:END` stops after 8 tokens, and ends the stream in that way."""
        early, _, end = fault.partition("after_8:")
        count, end = (8, end) if end and not early else (count, "length")
        texts = ["a" * count] if fault == "one_piece" else "a" * count
        chunks = [{"choices": [{"index": 0, "text": text}]} for text in texts]
        if end in ("length", "stop", "abort", "uncounted"):
            chunks[-1]["choices"][0]["finish_reason"] = "stop" if end == "uncounted" else end
        if end in ("length", "stop", "abort"):
            chunks.append({"choices": [], "usage": {"completion_tokens": count}})
        chunks += [{"error": {"message": "out of memory"}}] if fault == "stream_error" else []
        self.reply(events(chunks, done=end not in ("silence", "reset")), cut=end == "reset")
