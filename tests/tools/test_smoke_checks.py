"""`smoke --url` against servers with planted faults."""

import contextlib
import itertools
import json
import re
import subprocess
import sys
import threading

import pytest

from minimax_plugin.engines.core.status import worker_name, write_status
from minimax_plugin.tools import secrets
from minimax_plugin.tools.cli import main
from minimax_plugin.tools.client import Client, NoReply
from minimax_plugin.tools.smoke.answers import Answer, Wrong, _loop, sane
from minimax_plugin.tools.smoke.checks import CHECKS, run_checks
from minimax_plugin.tools.smoke.server import free_port
from minimax_plugin.tools.smoke.trained import thinking_markers
from minimax_plugin.tools.smoke.under_test import ServerUnderTest

from .fake_server import PARSERS, gauges, serving

KEY = "sk-secret-" + "0123456789" * 5


@pytest.fixture
def smoke(capsys, monkeypatch):
    """The exit code, the JSON with its checks by name, and all that was printed."""
    monkeypatch.setattr(secrets, "_remembered", set())  # Or a key from here is masked in later tests.

    def run(fault, *flags, key=None, metrics=""):
        with serving(fault, key) as server:
            server.metrics, run.headers = metrics, server.headers
            code = main(["smoke", "--url", server.url, "--json", *map(str, flags)])
        out, err = capsys.readouterr()
        found = json.loads(out)
        return code, {**found, **{check["name"]: check for check in found["checks"]}}, out + err

    return run


def named(found, verdict):
    return [check["name"] for check in found["checks"] if check["verdict"] == verdict]


@pytest.mark.parametrize("harmless", ["none", "rounding", "atomic_adds"])
def test_a_right_server_passes(smoke, harmless):
    code, found, _ = smoke(harmless)
    assert (code, found["passed"], named(found, "skipped")) == (0, 12, ["plugin ran"])


def test_variants_for_token_counts_are_not_taken_for_late_batches():
    with serving("token_variants") as server:
        assert CHECKS["first token on time"](
            ServerUnderTest(Client(server.url, 60), "fake", None, trained=True)
        )


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        ("nul", "completions", "NUL"),
        ("token_0", "completions", "repeats '!'"),
        ("empty", "chat", "empty"),
        ("loop", "completions", "repeats ' the'"),
        ("longer_loop", "completions", "repeats ' I am a'"),
        ("junk", "completions", "is not text"),
        ("deaf_chat", "chat", "same answer"),
        ("no_choices", "first token on time", "not in OpenAI's format"),
        ("aborts", "completions", "its finish_reason is 'abort'"),
        ("unfinished", "streaming", "without a finish_reason"),
        ("cut", "streaming", "the stream broke off"),
        ("deaf", "completions", "same answer"),
        ("no_choices", "completions", "not in OpenAI's format"),
        ("unsteady", "same answer twice", "greedy answers differ"),
        ("ignorant", "known answers", "capital of France"),
        ("long_loop", "prompt past 2,048", "repeats"),
        ("full_hit", "prefix hits", "a full hit differs from a cold prompt"),
        ("streamed_markers", "thinking markers", "<mm:think> when streaming"),
    ],
)
def test_a_fault_fails_the_check_meant_for_it(smoke, fault, check, words):
    code, found, _ = smoke(fault)
    assert (code, found[check]["verdict"]) == (1, "failed")
    assert words in found[check]["detail"]


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        ("stream_drops", "streaming", "adds up to another text"),
        ("long", "prompt past 16,384", "missed the needle"),
        ("partial_hit", "prefix hits", "a partial hit differs"),
        ("markers", "thinking markers", "<mm:think>;"),
        ("endless_call", "tool call", "did not end"),
        ("no_call", "tool call", "called no tool"),
        ("split_call", "tool call", "call 1 of 2 when streaming is to get_weather with '{"),
        ("nameless_second", "tool call", "call 2 of 2 when streaming is to no name"),
        ("cut_call", "tool call", "call 1 of 1 when streaming"),
        ("name_twice", "tool call", "get_weatherget_weather"),
        ("call_twice", "tool call", "2 calls when streaming, and 1 when not"),
        ("no_id", "tool call", "has no id"),
        ("no_index", "tool call", "has no index"),
        ("no_streamed_call", "tool call", "called no tool when streaming"),
        ("markup_in_call", "tool call", "holds </parameter>"),
        ("markup_after_call", "tool call", "content holds </minimax:tool_call>"),
        ("recompiles", "first token on time", "new batch sizes were late"),
        ("crossed", "concurrent requests", "agree with the same sent alone"),
    ],
)
def test_a_narrow_fault_fails_that_check_alone(smoke, fault, check, words):
    code, found, _ = smoke(fault)
    assert (code, named(found, "failed")) == (1, [check])
    assert words in found[check]["detail"]


@pytest.mark.parametrize(
    "markup", ["</thinking>", "<think>", "<tool_call>", "<invoke name=", "]<]minimax[>[", "]~b]", "[e~["]
)
def test_the_models_own_markup_in_content_fails(markup):
    with serving(f"says:{markup}") as server, pytest.raises(Wrong, match=re.escape(f"holds {markup};")):
        thinking_markers(ServerUnderTest(Client(server.url, 60), "fake", None, trained=True))


@pytest.mark.parametrize("fault", [*PARSERS, "strips_streamed"])
def test_a_tool_parser_that_changes_a_value_fails(smoke, fault):
    code, found, _ = smoke(fault)
    assert (code, named(found, "failed")) == (1, ["tool call"])
    assert "parser change values" in found["tool call"]["detail"]


def test_nothing_that_is_set_for_another_service_is_sent(smoke, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "for-another-service")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: for-another-service")
    assert smoke("none")[0] == 0
    assert smoke.headers
    assert "for-another-service" not in str(smoke.headers)
    code, found, _ = smoke("none", key="for-another-service")
    assert code == 2
    assert re.search("wants a key .HTTP 401.* with --api-key-env NAME", found["error"])


def test_a_key_given_in_place_of_its_variable_is_not_printed(smoke):
    code, found, printed = smoke("none", "--api-key-env", KEY)
    assert (code, "takes the name of a variable" in found["error"], "secret" in printed) == (2, True, False)


@pytest.mark.parametrize("where", ["models", "completions"])
def test_a_redirect_is_not_followed(smoke, where):
    with serving("none") as other:
        code, found, _ = smoke(f"{where}:{other.url}")
    assert (code, other.headers, f"redirects to {other.url}" in found["error"]) == (2, [], True)


def test_other_angle_brackets_pass():
    with serving("says: <b>7</b> < 91, I think> [1]<[2]") as server:
        assert thinking_markers(ServerUnderTest(Client(server.url, 60), "fake", None, trained=True))


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        ("completions_stream:pings", "streaming", "had not ended after 1 s"),
        ("completions:nested", "completions", "not in OpenAI's format"),
    ],
)
def test_a_reply_that_cannot_be_read_fails_its_check(fault, check, words):
    with serving(fault) as server:
        tested = ServerUnderTest(Client(server.url, 1 if "pings" in fault else 60), "fake")
        (result,) = run_checks(tested, {check: CHECKS[check]})
    assert (result.verdict, words in result.detail) == ("failed", True)


@pytest.mark.parametrize("how", ["drips", "headers_drip"])
def test_a_request_past_its_time_is_cancelled_and_its_connection_closed(how):
    with serving(f"health:{how}") as server:
        hung_up = threading.Event()
        server.handle_error = lambda *_: hung_up.set()
        with pytest.raises(NoReply, match="no answer in 1 s"):
            Client(server.url, 1).page("/health")
        assert hung_up.wait(30)  # It would drip for a minute.


def test_a_servers_text_cannot_steer_the_terminal(smoke):
    code, _, printed = smoke("forges")
    assert (code, "\x1b" in printed, "\n   1/13  passed" in printed) == (1, False, False)
    assert r"Checking \x1b[2J\n   1/13  passed  forged at" in printed


def test_what_cannot_apply_is_skipped_with_its_reason(smoke):
    code, found, _ = smoke("plain", "--context", 4096)
    assert code == 0
    assert named(found, "skipped") == ["plugin ran", "prompt past 16,384", "prefix hits", "tool call"]
    assert "4,096" in found["prompt past 16,384"]["detail"]
    assert named(smoke("whole_hits_only")[1], "skipped") == ["plugin ran", "prefix hits"]
    code, found, _ = smoke("ignorant", "--untrained")
    assert (code, found["known answers"]["detail"]) == (0, "the model is not trained")


def test_only_a_living_worker_shows_that_the_plugin_ran(smoke, tmp_path, monkeypatch):
    status = {"parts": [{"part": "router", "runs": "plugin", "detail": ""}]}
    monkeypatch.setenv("MINIMAX_PLUGIN_STATUS_DIR", str(tmp_path))
    ended = f"from minimax_plugin.engines.core.status import write_status; write_status('old', {status})"
    subprocess.run([sys.executable, "-c", ended], check=True)
    for number, other in enumerate(["[", "[" * 10**5, '{"parts": null}', json.dumps(status)]):
        (tmp_path / f"{number}.json").write_text(other)
    (tmp_path / "folder.json").mkdir()
    assert named(smoke("none")[1], "failed") == ["plugin ran"]
    write_status("new", status)
    metrics = gauges(**{worker_name(): 1})
    assert smoke("none", "--status-dir", tmp_path, metrics=metrics)[1]["plugin ran"]["detail"] == "router"
    write_status(
        "overridden", {"parts": [{"part": "probe", "runs": "wrong", "detail": "Some: beta is dropped"}]}
    )
    assert smoke("none", "--status-dir", tmp_path)[1]["plugin ran"]["verdict"] == "failed"


@pytest.mark.parametrize(
    ("fault", "wanted", "code"),
    [("none", KEY, 0), ("none", "another", 2), ("quotes_key", None, 1), ("says_key", None, 0)],
)
def test_the_key_is_used_and_never_printed(smoke, monkeypatch, fault, wanted, code):
    monkeypatch.setenv("ANY_NAME", KEY)
    got, _, printed = smoke(fault, "--api-key-env", "ANY_NAME", key=wanted)
    assert got == code
    assert "secret" not in printed


@pytest.mark.parametrize(
    ("fault", "flags", "words"),
    [
        ("two_models", [], "lists fake, other; name the model with --model"),
        ("rate_limit", [], "answers HTTP 429"),
        ("none", ["--model", "fak"], "has no model 'fak'; it lists fake"),
        ("none", ["tiny-m2-vllm"], "recipe does not apply"),
        ("hangs", ["--answer-timeout", 1], "no answer in 1 s"),
        ("completions:drips", ["--answer-timeout", 1], "no answer in 1 s"),
        ("models:headers_drip", ["--answer-timeout", 1], "no answer in 1 s"),
        ("completions:endless", [], "passed the limit of 4 MiB"),
        ("completions_stream:endless", [], "passed the limit of 4 MiB"),
        ("models:endless_error", [], "passed the limit of 4 MiB"),
        ("models:inflates", [], "passed the limit of 4 MiB"),
        ("models:nested", [], "gives no list of models"),
        ("models:503", [], "answers HTTP 503 for its list of models: is it ready?"),
        ("models:404", [], "answers HTTP 404 for its list of models: is the URL right?"),
        ("none", ["--require", "router"], "need --status-dir"),
    ],
)
def test_it_cannot_run(smoke, fault, flags, words):
    code, found, _ = smoke(fault, *flags)
    assert code == 2
    assert words in found["error"]


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("127.0.0.1:{port}", "does not answer"),
        ("ftp://127.0.0.1:{port}", "must look like"),
        ("http://127.0.0.1:port", "must look like"),
        ("http://me:secret@127.0.0.1:{port}", "for a key, use --api-key-env"),
    ],
)
def test_a_bad_url(capsys, url, words):
    assert main(["smoke", "--url", url.format(port=free_port())]) == 2
    printed = capsys.readouterr().err
    assert words in printed
    assert "secret" not in printed


@pytest.mark.parametrize(
    ("text", "loops"),
    [
        ("ab" * 16, True),
        ("Yes. " + "call(); " * 40, True),
        ("A long enough sentence, then" + " " * 17, False),
    ],
)
def test_a_loop_is_most_of_the_text(text, loops):
    with pytest.raises(Wrong) if loops else contextlib.nullcontext():
        assert sane(text, trained=False) == text


def test_the_search_for_a_loop_finds_what_trying_every_period_does():
    for length in range(1, 15):
        for text in map("".join, itertools.product("ab", repeat=length)):
            tails = {period: text[-max(6 * period, length // 2) :] for period in range(1, length // 6 + 1)}
            loops = any(tail[period:] == tail[:-period] for period, tail in tails.items())
            assert bool(_loop(text, 6)) == loops
    counting = " ".join(map(str, range(200_000)))
    assert (_loop(counting, 6), _loop(counting * 7, 6)) == (None, counting)


@pytest.mark.parametrize(("gap", "agree"), [(0.1, True), (3.0, False)])
def test_answers_may_part_at_a_near_tie_only(gap, agree):
    first = Answer("ab", tokens="ab", top_logprobs=[{"a": 0}, {"b": -1, "c": -1.1}])
    second = Answer("ac", tokens="ac", top_logprobs=[{"a": 0}, {"c": -1, "b": -1 - gap}])
    assert first.agrees_with(second) == second.agrees_with(first) == agree
    assert not Answer("ab").agrees_with(Answer("ac"))
