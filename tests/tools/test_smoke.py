import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

from minimax_plugin.tools import smoke
from minimax_plugin.tools.cli import main
from minimax_plugin.tools.errors import CannotRun
from minimax_plugin.tools.smoke import server
from minimax_plugin.tools.smoke.launch import Launch


@pytest.fixture
def run(tiny, tmp_path, monkeypatch, capsys):
    """`smoke` on a server with a planted fault. Afterwards, none of its processes may live."""
    pids = tmp_path / "pids"

    def run(fault, *flags):
        def launch(engine, family, model, port, plugin, tiny):
            command = [sys.executable, str(Path(__file__).with_name("fake_server.py")), str(port), fault]
            return Launch(command, 20_480, {"PID_FILE": str(pids)})

        monkeypatch.setattr(smoke, "launch", launch)
        code = main(["smoke", "--model", str(tiny["m2"]), *flags])
        for pid in map(int, pids.read_text().split()):
            assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        return code, "".join(capsys.readouterr())

    return run


def test_a_right_server_passes_and_others_are_left_alone(run, monkeypatch):
    monkeypatch.setattr(server, "STOP_SECONDS", 2)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        code, output = run("stubborn")
        assert bystander.poll() is None
        bystander.communicate(b"\n")
    assert (code, output.splitlines()[-1]) == (0, "7 passed, 0 failed, 0 skipped")


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        ("nul", "completions", "NUL"),
        ("empty", "completions", "empty"),
        ("loop", "completions", "repeats one token"),
        ("deaf", "completions", "same answer"),
        ("no_choices", "completions", "not in OpenAI's format"),
        ("unsteady", "same answer twice", "greedy answers differ"),
        ("stream", "chat and stream", "adds up to '<think>"),
        ("long", "prompt past 16,384", "repeats one token"),
        ("no_plugin", "plugin ran", "no worker reported"),
        ("left", "plugin ran", "left to the engine"),
    ],
)
def test_a_fault_fails_the_check_meant_for_it(run, fault, check, words):
    code, output = run(fault)
    assert code == 1
    assert re.search(f"failed +{check} .*{words}", output)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("dies", "out of memory"), ("hangs", "no answer in 1 s"), ("never_ready", "not ready after 5 s")],
)
def test_a_broken_server_shows_the_end_of_its_log(run, monkeypatch, fault, words):
    monkeypatch.setattr(smoke, "ANSWER_SECONDS", 1)
    code, output = run(fault, "--timeout", "5" if fault == "never_ready" else "60")
    assert code == 2
    assert words in output
    assert "loading weights" in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing_behind(run, tmp_path, number):
    def interrupt():
        while not (tmp_path / "pids").exists():
            time.sleep(0.05)
        time.sleep(0.5)
        os.kill(os.getpid(), number)

    before = signal.signal(number, signal.default_int_handler)  # A background job starts with SIGINT ignored.
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        code, output = run("never_ready", "--timeout", "60")
    finally:
        signal.signal(number, before)
    assert code == 128 + number
    assert f"stopped by {number.name}" in output


def test_a_taken_port_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(CannotRun, match="is in use"):
        server.Server([sys.executable], taken.getsockname()[1], tmp_path / "log", {})


def test_a_missing_model_folder(capsys):
    assert main(["smoke", "--model", "m4"]) == 2
    assert "the model is m2, m3 or a checkpoint folder" in capsys.readouterr().err


def test_the_default_on_a_cpu(reference_device):
    pytest.importorskip("transformers")
    command = [sys.executable, "-m", "minimax_plugin", "smoke"]
    done = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "tiny M3 with transformers' own server on the CPU (there is no GPU)" in done.stdout
    assert "router, swiglu, indexer" in done.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_an_engine_that_cannot_run_here(capsys):
    assert main(["smoke", "--engine", "sglang"]) == 2
    assert "minimax-plugin smoke: sglang " in capsys.readouterr().err
