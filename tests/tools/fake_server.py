"""An OpenAI server on loopback that plays a trained model, and is right but for one planted fault.

As `fake_server.py FAULT --port N` it also starts a daemon, as engines do, and writes both ids to PID_FILE.
"""

import contextlib
import copy
import gzip
import hashlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from minimax_plugin.engines.core.status import write_status

FACTS = {"France": "Paris", "plus": "19", "planet": "Earth"}
WEATHER = {
    "id": "a",
    "type": "function",
    "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'},
}
FORGERY = "\x1b[2J\n   1/13  passed  forged"
_OPENING = {"index": 0, "id": "a", "function": {"name": "get_weather", "arguments": '{"city": '}}
_REST = {"index": 0, "function": {"arguments": '"Paris"}'}}
STREAMED_CALLS = {
    "split_call": [_OPENING, {**_REST, "index": 1}],
    "nameless_second": [_OPENING, _REST, {"index": 1, "function": {"arguments": '"}'}}],
    "cut_call": [_OPENING],
    "name_twice": [_OPENING, {"index": 0, "function": {**_REST["function"], "name": "get_weather"}}],
    "call_twice": [_OPENING, _REST, {**WEATHER, "index": 1}],
    "no_id": [{**_OPENING, "id": None}, _REST],
    "no_index": [WEATHER],
    "markup_in_call": [_OPENING, {"index": 0, "function": {"arguments": '"Paris</parameter>"}'}}],
    "no_streamed_call": [],
}
PARSERS = {
    "casts_digits": lambda value: int(value) if value == "3" else value,
    "casts_none": lambda value: None if value == "none" else value,
    "empties_lists": lambda value: "" if value == [] else value,
    "strips": lambda value: value.strip() if isinstance(value, str) else value,
    "keeps_text": lambda value: value if isinstance(value, str) else json.dumps(value),
    "zero_for_false": lambda value: 0 if value is False else value,
}
"""What careless tool-call parsers do to a value. With `_streamed` after its name, only in streams."""


def gauges(**workers):
    """A page of metrics, in which each worker runs the router or leaves it."""
    line = 'minimax_plugin_part{{part="router",rank="0",role="target",worker="{}"}} {:.1f}\n'
    return "".join(line.format(*each) for each in workers.items())


def events(chunks, done=True):
    return "".join(f"data: {json.dumps(each)}\n\n" for each in chunks) + "data: [DONE]\n\n" * done


def logprobs_of(tokens, request):
    """The digits 0 and 1 are a near tie."""
    rivals = [{" 0": -0.6, " 1": -0.8} if token in (" 0", " 1") else {token: 0.0} for token in tokens]
    listed = [[{"token": token, "logprob": value} for token, value in each.items()] for each in rivals]
    in_chat = [{"token": token, "top_logprobs": each} for token, each in zip(tokens, listed, strict=True)]
    found = {"content": in_chat} if "messages" in request else {"tokens": tokens, "top_logprobs": rivals}
    return {"logprobs": found} if request.get("logprobs") else {}


def words(seed, count=12):
    return [" " + hashlib.sha256(f"{seed}{i}".encode()).hexdigest()[:4] for i in range(count)]


class Fake(ThreadingHTTPServer):
    request_queue_size = 128
    metrics, listed = "", None

    def __init__(self, port, fault, key=None):
        super().__init__(("127.0.0.1", port), Handler)
        self.replies = itertools.count()
        self.fault, self.key, self.url = fault, key, f"http://127.0.0.1:{self.server_port}"
        self.count, self.cache, self.lock = itertools.count(), [], threading.Lock()
        self.batch, self.compiled = [], set()
        self.headers = []

    def handle_error(self, *request):
        if not isinstance(sys.exception(), ConnectionError):  # A client that gave up is no news.
            super().handle_error(*request)

    def cached(self, prompt, salt):
        with self.lock:
            earlier = [text for its_salt, text in self.cache if its_salt == salt]
            self.cache.append((salt, prompt))
        return max((len(os.path.commonprefix([prompt, text])) for text in earlier), default=0)  # noqa: RUF071

    def join_batch(self, prompt):
        """Requests that come close together form one."""
        with self.lock:
            batch = self.batch
            batch.append(prompt)
        time.sleep(0.05)
        with self.lock:
            if batch is self.batch:
                self.batch = []
                tokens = len(" ".join(batch).split())
                variant = (tokens // 16, tokens % 4) if self.fault == "token_variants" else len(batch)
                if variant not in self.compiled:
                    time.sleep({"recompiles": 0.7, "token_variants": 0.3}.get(self.fault, 0))
                self.compiled.add(variant)
        return batch

    def say(self, prompt, cached, batch):
        length = len(prompt.split())
        if self.fault == "crossed" and len(batch) > 1 and prompt in batch[:4]:
            prompt = batch[batch.index(prompt) - 1]
        known = [answer for word, answer in FACTS.items() if word in prompt]
        right = [*re.findall(r"vault is( \d+)", prompt), *known, *words(prompt)]
        wrong = {
            "nul": ["\0"] * 24,
            "token_0": ["!"] * 24,
            "empty": [""],
            "loop": [" Well,", *[" the"] * 23],
            "longer_loop": [*right[:1], *[" I", " am", " a"] * 8],
            "junk": [f"{word[:2]}\ufffd" for word in right],
            "forges": [FORGERY],
            "deaf": ["one and the same"],
            "ignorant": words(prompt),
            "unsteady": words(next(self.count)),
            "rounding": [*right[:-1], f" {int(cached == len(prompt))}"],
            "atomic_adds": [*right[:-1], f" {next(self.replies) % 2}"],
            "long": words("") if length > 16_384 else right,
            "long_loop": ["!"] * 24 if length > 2048 else right,
            "full_hit": words("") if 1000 < cached == len(prompt) else right,
            "partial_hit": words("") if 1000 < cached < len(prompt) else right,
        }
        return wrong.get(self.fault, right)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def refused(self):
        self.server.headers.append(dict(self.headers))
        given = self.headers.get("Authorization", "")
        if refuse := self.server.key and given != f"Bearer {self.server.key}":
            self.reply({"error": {"message": f"wrong key: {given}"}}, 401)
        return refuse

    def misbehaved(self):
        """For a fault `WHERE:HOW`, a reply that no limit on silence would end, or that no parser survives."""
        where, _, how = self.server.fault.partition(":")
        if where != self.path.rpartition("/")[2] + getattr(self, "suffix", ""):
            return False
        if how.startswith("http:"):
            self.send_response(307)
            self.send_header("Location", how + self.path)
            self.end_headers()
            return True
        if how.isdecimal():
            self.reply({}, int(how))
            return True
        head = b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n"
        start, piece, count, pause = {
            "pings": (b"HTTP/1.0 200 OK\r\n\r\n", b": ping\n\n", 300, 0.2),
            "drips": (head + b"\r\n", b" ", 300, 0.2),
            "headers_drip": (head + b"X-Slow: ", b"x", 300, 0.2),
            "endless": (head + b"\r\n", b" " * 2**16, 2**14, 0),
            "endless_error": (b"HTTP/1.0 500 No\r\n\r\n", b" " * 2**16, 2**14, 0),
            "inflates": (head + b"Content-Encoding: gzip\r\n\r\n", gzip.compress(b" " * 2**23), 1, 0),
            "nested": (head + b"\r\n", b"[" * 10**5, 1, 0),
        }[how]
        self.wfile.write(start)
        for _ in range(count):
            self.wfile.write(piece)
            time.sleep(pause)
        return True

    def do_GET(self):
        if self.misbehaved():
            return
        if self.path == "/health":
            self.reply({}, 503 if self.server.fault == "never_ready" else 200)
        elif self.path == "/metrics":
            self.reply(self.server.metrics, 200 if self.server.metrics else 404)
        elif not self.refused():
            names = {"two_models": ["fake", "other"], "forges": [FORGERY]}.get(self.server.fault, ["fake"])
            self.reply(
                {
                    "data": [
                        {"id": name, "max_model_len": 20_480} | (self.server.listed or {}) for name in names
                    ]
                }
            )

    def do_POST(self):
        fault = self.server.fault
        if fault == "dies":
            print("out of memory", flush=True)
            os._exit(3)
        if fault == "hangs":
            time.sleep(60)
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.suffix = "_stream" if request.get("stream") else ""
        if self.refused() or self.misbehaved():
            return
        if fault == "quotes_key":
            self.reply({"error": {"message": self.headers["Authorization"]}}, 500)
        elif fault == "rate_limit":
            self.reply({}, 429)
        elif request["model"] not in ("fake", "renamed", FORGERY):
            self.reply({"error": {"message": "no such model"}}, 404)
        elif fault == "plain" and {"logprobs", "cache_salt", "tools"} & set(request):
            self.reply({"error": {"message": "unknown field"}}, 400)
        else:
            self.complete(request, fault)

    def complete(self, request, fault):
        chat = "messages" in request
        prompt = request["messages"][0]["content"] if chat else request["prompt"]
        batch = (
            self.server.join_batch(prompt) if fault in ("recompiles", "token_variants", "crossed") else None
        )
        cached = self.server.cached(prompt, request.get("cache_salt"))
        tokens = self.server.say(prompt, cached, batch)
        if chat and fault == "deaf_chat":
            tokens = words("")
        if fault == "says_key":
            tokens = [*tokens[:3], self.headers["Authorization"]]
        if chat and (fault == "markers" or (fault == "streamed_markers" and request.get("stream"))):
            tokens = ["<mm:think>", "Hm.", "</mm:think>", *tokens]
        if chat and fault.startswith("says:"):
            tokens = [*tokens, *fault.removeprefix("says:")]
        call, pieces = WEATHER, STREAMED_CALLS.get(fault, [_OPENING, _REST])
        if request.get("tools") and (name := request["tools"][0]["function"]["name"]) != "get_weather":
            parse = PARSERS.get(
                fault.removesuffix("_streamed") if request.get("stream") else fault, copy.copy
            )
            given = {key: parse(value) for key, value in json.loads(prompt.splitlines()[-1]).items()}
            call = {**WEATHER, "function": {"name": name, "arguments": json.dumps(given)}}
            pieces = [{**call, "index": 0}]
        end = {"finish_reason": "abort" if fault == "aborts" else "stop"}
        if request.get("stream"):
            if request.get("tools"):
                choices = [{"delta": {"tool_calls": [piece]}} for piece in pieces]
                choices += [{"delta": {"content": "</minimax:tool_call>"}}] * (fault == "markup_after_call")
            else:
                tokens = tokens[1:] if fault == "stream_drops" else tokens
                choices = [
                    {"text": token, "delta": {"content": token}, **logprobs_of([token], request)}
                    for token in tokens
                ]
            choices += [{"text": "", "delta": {}, **end}] * (fault != "unfinished")
            cut = fault == "cut"
            self.reply(
                events([{"choices": [each]} for each in choices[: 3 if cut else None]], not cut), cut=cut
            )
            return
        text = "".join(tokens)
        choice = {
            "index": 0,
            "text": text,
            "message": {"content": text},
            **end,
            **logprobs_of(tokens, request),
        }
        if request.get("tools") and fault != "no_call":
            endless = fault == "endless_call"
            choice["message"] = {"content": None, "tool_calls": [call] * (60 if endless else 1)}
            choice["finish_reason"] = "length" if endless else "tool_calls"
        usage = {"prompt_tokens": len(prompt.split())}
        if fault == "whole_hits_only" and cached < len(prompt):
            cached = 0
        if fault != "plain":
            usage["prompt_tokens_details"] = {"cached_tokens": len(prompt[:cached].split())}
        self.reply({"choices": [] if fault == "no_choices" else [choice], "usage": usage})

    def reply(self, body, status=200, cut=False):
        text = isinstance(body, str)
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if text else "application/json")
        if cut:
            self.send_header("Content-Length", str(2 * len(body)))
        self.end_headers()
        self.wfile.write((body if text else json.dumps(body)).encode())


@contextlib.contextmanager
def serving(fault, key=None, kind=Fake):
    with kind(0, fault, key) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def main(port, fault):
    if fault == "stubborn":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    daemon = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], start_new_session=True)
    if fault == "dies":
        os.ftruncate(1, os.lseek(1, 300 * 2**20, os.SEEK_SET))  # A long log that takes no room.
        print("\n", sys.argv, os.environ.get("HTTPS_PROXY"), os.environ.get("MY_TOKEN"), FORGERY)
        print("Args(admin_api_key='from-a-secret-file', max_tokens=12345678) hf_" + "secret" * 5)
    print("loading weights", flush=True)
    Path(os.environ["PID_FILE"]).write_text(f"{os.getpid()} {daemon.pid}")
    if fault != "no_plugin":
        row = {"part": "router", "runs": "engine" if fault == "left" else "plugin", "detail": "why"}
        write_status("worker", {"parts": [row]})
    Fake(port, fault).serve_forever()


if __name__ == "__main__":
    main(int(sys.argv[sys.argv.index("--port") + 1]), sys.argv[1])
