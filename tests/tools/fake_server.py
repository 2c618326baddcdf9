"""`fake_server.py PORT FAULT`: an OpenAI server on loopback that is right but for one planted fault.

It also starts a daemon, as engines do, and writes that process's id to the file in PID_FILE.
"""

import hashlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PORT, FAULT = int(sys.argv[1]), sys.argv[2]
COUNT = itertools.count()


def say(prompt):
    tokens = len(prompt.split())
    wrong = {
        "nul": "\0" * 24,
        "empty": "",
        "loop": " the" * 24,
        "deaf": "one and the same",
        "unsteady": f"answer {next(COUNT)}",
        "long": "!" * 24 if tokens > 16_384 else None,
    }.get(FAULT)
    return hashlib.sha256(prompt.encode()).hexdigest() if wrong is None else wrong


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply("", 503 if FAULT == "never_ready" else 200)

    def do_POST(self):
        if FAULT == "dies":
            print("out of memory", flush=True)
            os._exit(3)
        if FAULT == "hangs":
            time.sleep(60)
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = request.get("prompt") or request["messages"][0]["content"]
        text = say(prompt)
        if request.get("stream"):
            pieces = ["<think>" * (FAULT == "stream"), text[:9], text[9:]]
            events = [json.dumps({"choices": [{"delta": {"content": piece}}]}) for piece in pieces]
            self.reply(
                "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]), kind="text/event-stream"
            )
        else:
            choices = [] if FAULT == "no_choices" else [{"text": text, "message": {"content": text}}]
            self.reply(json.dumps({"choices": choices, "usage": {"prompt_tokens": len(prompt.split())}}))

    def reply(self, body, status=200, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body.encode())


if FAULT == "stubborn":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
daemon = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], start_new_session=True)
Path(os.environ["PID_FILE"]).write_text(f"{os.getpid()} {daemon.pid}")
if FAULT != "no_plugin":
    status = Path(os.environ["MINIMAX_PLUGIN_STATUS_DIR"])
    status.mkdir()
    row = {"part": "router", "runs": "engine" if FAULT == "left" else "plugin", "detail": "why"}
    (status / "worker.json").write_text(json.dumps({"parts": [row]}))
print("loading weights", flush=True)
ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
