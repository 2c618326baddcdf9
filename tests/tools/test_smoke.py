"""`smoke` starts a server, and whatever happens, stops it."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import psutil
import pytest
import torch

from minimax_plugin.tools.cli import main
from minimax_plugin.tools.errors import CannotRun
from minimax_plugin.tools.smoke import launch, processes, server

SECRETS = 'environment.MY_TOKEN = "secret-in-a-variable"\nflags.hf-token = "secret-in-the-flags"\n'


def lives(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """`smoke` on a server with a planted fault. Afterwards, none of its processes may live."""
    pids, recipe = tmp_path / "pids", tmp_path / "fake.toml"
    keys = 'engine = "transformers"\nmodel = "fake"\ncontext = 20480\n'
    recipe.write_text(f'{keys}environment.PID_FILE = "{pids}"\n{SECRETS}')

    def run(fault, *flags):
        program = [str(Path(__file__).with_name("fake_server.py")), fault]
        monkeypatch.setitem(launch.PROGRAMS, "transformers", program)
        code = main(["smoke", str(recipe), *flags])
        for pid in map(int, pids.read_text().split()):
            assert not lives(pid)
        return code, "".join(capsys.readouterr())

    return run


def test_a_right_server_passes_and_others_are_left_alone(run, monkeypatch):
    monkeypatch.setattr(processes, "STOP_SECONDS", 2)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        code, output = run("stubborn")
        assert bystander.poll() is None
        bystander.communicate(b"\n")
    assert (code, output.splitlines()[-1]) == (0, "13 passed, 0 failed, 0 skipped")


@pytest.mark.parametrize(("fault", "words"), [("no_plugin", "no worker"), ("left", "left to the engine")])
def test_a_server_without_the_plugin_fails(run, fault, words):
    code, output = run(fault)
    (failed,) = (line for line in output.splitlines() if "  failed  " in line)
    assert (code, "plugin ran" in failed, words in failed) == (1, True, True)


@pytest.mark.parametrize(
    ("fault", "flag", "words"),
    [
        ("dies", "--timeout=60", "exited with code 3"),
        ("hangs", "--answer-timeout=1", "no answer in 1 s"),
        ("never_ready", "--timeout=5", "not ready after 5 s"),
        ("health:drips", "--timeout=5", "not ready after 5 s"),
        ("completions:endless", "--timeout=60", "passed the limit of 4 MiB"),
    ],
)
def test_a_broken_server_shows_the_end_of_its_log(run, fault, flag, words):
    code, output = run(fault, flag)
    assert code == 2
    assert words in output
    assert "loading weights" in output


def test_a_long_log_is_shown_from_its_end_as_text_and_without_secrets(run, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "me:secret-of-the-proxy@127.0.0.1:9")
    tracemalloc.start()
    try:
        code, output = run("dies", "--json", "--", "--admin-key=secret-after-the-dashes")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (code, peak < 100 * 2**20) == (2, True)
    assert "secret" not in output
    assert all(kept in output for kept in ("--hf-token", "@127.0.0.1:9", "max_tokens=12345678", r"\x1b[2J"))
    assert "\n    |    1/13  passed  forged\n" in output


def test_required_parts_and_workers_are_checked_on_a_recipe(run):
    code, output = run("none", "--require", "router", "--workers", "2")
    assert (code, "--workers is 2, but 1 reported" in output) == (1, True)


def test_the_server_ends_when_smoke_is_killed_outright(tmp_path):
    command = [sys.executable, str(Path(__file__).with_name("fake_server.py")), "stubborn", "--port", "0"]
    environment = {"PID_FILE": "pids", "MINIMAX_PLUGIN_STATUS_DIR": "status"}
    script = (
        "from pathlib import Path; from minimax_plugin.tools.smoke.processes import finished; "
        f"finished('it', {command}, Path('log'), {environment})"
    )
    pids, deadline = tmp_path / "pids", time.monotonic() + 60
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as smoke:
        while not (pids.exists() and pids.read_text()) and time.monotonic() < deadline:
            time.sleep(0.05)
        started = [child.pid for child in psutil.Process(smoke.pid).children(recursive=True)]
        smoke.kill()
    assert set(map(int, pids.read_text().split())) < set(started)
    while any(map(lives, started)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(lives, started))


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


def test_a_missing_extra_is_named_in_one_line(capsys, monkeypatch):
    """As beside vLLM, which installs transformers but not all that transformers' server needs."""
    monkeypatch.setitem(sys.modules, "accelerate", None)
    monkeypatch.setitem(launch.PROGRAMS, "transformers", ["-c", "raise ImportError('accelerate')"])
    assert main(["smoke", "--engine", "transformers", "--model", "m2"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "transformers extra; run: pip install 'transformers[serving]" in line


def test_a_missing_model_folder(capsys):
    assert main(["smoke", "--model", "m4"]) == 2
    assert "the model is m2, m3 or a checkpoint folder" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_an_engine_that_cannot_run_here(capsys):
    assert main(["smoke", "--engine", "sglang"]) == 2
    assert "minimax-plugin smoke: sglang " in capsys.readouterr().err
