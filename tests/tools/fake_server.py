"""An OpenAI server on loopback that plays a trained model, and is right but for one planted fault.

As `fake_server.py FAULT --port N` it also starts a daemon, as engines do, and writes both ids to PID_FILE.
"""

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
WEATHER = {"type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}


def words(seed, count=12):
    return [" " + hashlib.sha256(f"{seed}{i}".encode()).hexdigest()[:4] for i in range(count)]


class Fake(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port, fault, key=None):
        super().__init__(("127.0.0.1", port), Handler)
        self.fault, self.key, self.url = fault, key, f"http://127.0.0.1:{self.server_port}"
        self.count, self.cache, self.lock = itertools.count(), [], threading.Lock()
        self.batch, self.compiled = [], set()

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
                if self.fault == "recompiles" and len(batch) not in self.compiled:
                    time.sleep(7 * 0.1)
                self.compiled.add(len(batch))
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
            "deaf": ["one and the same"],
            "ignorant": words(prompt),
            "unsteady": words(next(self.count)),
            "rounding": [*right[:-1], f" {int(cached == len(prompt))}"],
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
        given = self.headers.get("Authorization", "")
        if refuse := self.server.key and given != f"Bearer {self.server.key}":
            self.reply({"error": {"message": f"wrong key: {given}"}}, 401)
        return refuse

    def do_GET(self):
        if self.path == "/health":
            self.reply({}, 503 if self.server.fault == "never_ready" else 200)
        elif not self.refused():
            names = ["fake", "other"] if self.server.fault == "two_models" else ["fake"]
            self.reply({"data": [{"id": name, "max_model_len": 20_480} for name in names]})

    def do_POST(self):
        fault = self.server.fault
        if fault == "dies":
            print("out of memory", flush=True)
            os._exit(3)
        if fault == "hangs":
            time.sleep(60)
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.refused():
            return
        if fault == "quotes_key":
            self.reply({"error": {"message": self.headers["Authorization"]}}, 500)
        elif fault == "rate_limit":
            self.reply({}, 429)
        elif request["model"] != "fake":
            self.reply({"error": {"message": "no such model"}}, 404)
        elif fault == "plain" and {"logprobs", "cache_salt", "tools"} & set(request):
            self.reply({"error": {"message": "unknown field"}}, 400)
        else:
            self.complete(request, fault)

    def complete(self, request, fault):
        chat = "messages" in request
        prompt = request["messages"][0]["content"] if chat else request["prompt"]
        batch = self.server.join_batch(prompt) if fault in ("recompiles", "crossed") else None
        cached = self.server.cached(prompt, request.get("cache_salt"))
        tokens = self.server.say(prompt, cached, batch)
        if chat and fault == "deaf_chat":
            tokens = words("")
        if fault == "says_key":
            tokens = [*tokens[:3], self.headers["Authorization"]]
        if chat and (fault == "markers" or (fault == "streamed_markers" and request.get("stream"))):
            tokens = ["<mm:think>", "Hm.", "</mm:think>", *tokens]
        if request.get("stream"):
            tokens = tokens[1:] if fault == "stream_drops" else tokens
            events = [json.dumps({"choices": [{"text": t, "delta": {"content": t}}]}) for t in tokens]
            events = events[:3] if fault == "cut" else [*events, "[DONE]"]
            self.reply("".join(f"data: {event}\n\n" for event in events), cut=fault == "cut")
            return
        text = "".join(tokens)
        choice = {"index": 0, "text": text, "message": {"content": text}, "finish_reason": "stop"}
        if request.get("logprobs"):
            rivals = [{" 0": -0.6, " 1": -0.8} if token in (" 0", " 1") else {token: 0.0} for token in tokens]
            choice["logprobs"] = {"tokens": tokens, "top_logprobs": rivals}
        if request.get("tools") and fault != "no_call":
            endless = fault == "endless_call"
            choice["message"] = {"content": None, "tool_calls": [WEATHER] * (60 if endless else 1)}
            choice["finish_reason"] = "length" if endless else "tool_calls"
        usage = {"prompt_tokens": len(prompt.split())}
        if fault == "whole_hits_only" and cached < len(prompt):
            cached = 0
        if fault != "plain":
            usage["prompt_tokens_details"] = {"cached_tokens": len(prompt[:cached].split())}
        self.reply({"choices": [] if fault == "no_choices" else [choice], "usage": usage})

    def reply(self, body, status=200, cut=False):
        events = isinstance(body, str)
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if events else "application/json")
        if cut:
            self.send_header("Content-Length", str(2 * len(body)))
        self.end_headers()
        self.wfile.write((body if events else json.dumps(body)).encode())


def main(port, fault):
    if fault == "stubborn":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    daemon = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], start_new_session=True)
    print("loading weights", flush=True)
    Path(os.environ["PID_FILE"]).write_text(f"{os.getpid()} {daemon.pid}")
    if fault != "no_plugin":
        row = {"part": "router", "runs": "engine" if fault == "left" else "plugin", "detail": "why"}
        write_status("worker", {"parts": [row]})
    Fake(port, fault).serve_forever()


if __name__ == "__main__":
    main(int(sys.argv[sys.argv.index("--port") + 1]), sys.argv[1])
