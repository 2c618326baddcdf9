"""`compare` against servers with planted faults."""

import errno
import io
import itertools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from minimax_plugin.tools import client, timing
from minimax_plugin.tools.bench.serve import side, weights
from minimax_plugin.tools.cli import main
from minimax_plugin.tools.compare import drift, latency
from minimax_plugin.tools.compare.prompt_file import read_prompts
from minimax_plugin.tools.compare.samples import Sample
from minimax_plugin.tools.errors import CannotRun, require

from .fake_scorer import Scorer
from .fake_server import events, gauges, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # Of /v1/completions.
ROWS = ["prefill below 2,048", "decode below 2,048", "prefill past 2,048", "decode past 2,048"]


@pytest.fixture
def compare(capsys):
    def run(stock, plugin, *flags, **attributes):
        """Each of `attributes` is a pair, with a value for each server."""
        with serving(stock, kind=Scorer) as first, serving(plugin, kind=Scorer) as second:
            for name, values in attributes.items():
                for server, value in zip((first, second), values, strict=True):
                    setattr(server, name, value)
            code = main(["compare", first.url, second.url, "--rounds=2", "--concurrency=3", *map(str, flags)])
        run.requests = first.requests, second.requests
        run.headers = first.headers, second.headers
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in flags else out, err

    return run


def test_rounding_passes_and_the_samples_give_the_same_verdict_again(compare):
    code, found, progress = compare("none", "none", "--json")
    assert (code, found["verdict"], [row["what"] for row in found["drift"]]) == (0, "passed", ROWS)
    assert [row["yardstick"] for row in found["drift"][1:3]] == pytest.approx([0.0226, 0.113], rel=0.2)
    assert [row._asdict() for row in drift.rows([Sample(**each) for each in found["samples"]])] == found[
        "drift"
    ]
    assert [each["prompt_tokens"] for each in found["samples"][4:]] == [1500, 4096, 9165, 14_234, 19_304]
    assert [row["what"] for row in found["timings"][::2]] == [
        "TTFT, 1,500 tokens, concurrency 1",
        "TTFT, 19,304 tokens, concurrency 1",
        "TTFT, 4,096 tokens, concurrency 3",
    ]
    assert all(row["low"] <= row["change"] <= row["high"] for row in found["timings"])
    assert "[9/9]" in progress


def test_both_servers_are_timed_on_the_same_prompts_which_no_cache_holds(compare):
    compare("none", "none", "--longest", 100)
    stock, plugin = (
        sorted(each["prompt"] for each in side if each.get("stream")) for side in compare.requests
    )
    assert stock == plugin
    assert len({prompt[:8] for prompt in stock}) == len(stock) == 3 * (1 + 3)


@pytest.mark.parametrize(
    ("fault", "failed"),
    [("activation", ROWS), ("blocks", ROWS[2:]), ("decode_blocks", ROWS[3:]), ("nan", ROWS[1::2])],
)
def test_a_fault_fails_the_rows_that_it_reaches(compare, fault, failed):
    code, found, _ = compare("none", fault, "--json", "--longest", 3000)
    assert (code, [row["what"] for row in found["drift"] if row["verdict"] == "failed"]) == (1, failed)


@pytest.mark.parametrize(
    ("stock", "plugin", "words"),
    [
        ("ignores", "none", "stock server at .* gives no log-probabilities with token ids"),
        ("none", "refuses", "plugin server at .* gives no log-probabilities .*unknown field"),
        ("none", "no_echo", "gives no log-probabilities for a prompt"),
        ("exact", "none", "repeats itself exactly"),
        ("unsteady", "activation", "disagrees with itself"),
        ("nan", "none", "the stock server gave NaN"),
    ],
)
def test_without_a_noise_floor_it_says_so_and_still_gives_the_timings(compare, stock, plugin, words):
    code, printed, _ = compare(stock, plugin, "--longest", 3000)
    assert (code, printed.splitlines()[-1]) == (2, "No verdict.")
    assert re.search(words, printed)
    assert re.search(r"TPOT, 3,000 tokens, concurrency 3 .*(% to |too few rounds)", printed)


def test_two_exact_servers_that_agree_pass(compare):
    assert compare("exact", "exact", "--longest", 100)[0] == 0


@pytest.mark.parametrize(("gap", "verdict"), [(0.19, "passed"), (0.21, "failed")])
def test_the_limit_is_four_times_the_noise_floor(gap, verdict):
    same = [-1.0] * 100
    sample = Sample(10, [-1.05] * 100, same, [-1 - gap] * 100, same, same)
    assert drift.verdict(drift.rows([sample])) == verdict


def test_one_impossible_token_does_not_decide():
    same = [-1.0] * 1000
    prefill, *_ = drift.rows([Sample(10, [-1.05] * 1000, same, [-9999.0, *same[1:]], same, same)])
    assert (prefill.verdict, prefill.drift) == ("passed", pytest.approx(0.01))


@pytest.mark.parametrize(
    ("plugin", "words"),
    [
        ("other_tokens", "do they serve one model?"),
        ("models:503", "HTTP 503"),
        ("completions:endless", "passed the limit of 128 MiB"),
        ("completions:500", "the plugin server at"),
        ("stream_error", "out of memory"),
    ],
)
def test_it_cannot_run(compare, plugin, words):
    code, found, printed = compare("none", plugin, "--json", "--longest", 100)
    assert (code, words in found["error"], words in printed) == (2, True, True)
    assert bool(found["samples"]) == (plugin == "stream_error")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("after_8:done", "without a finish_reason"),
        ("after_8:silence", "without a finish_reason"),
        ("after_8:reset", "the stream broke off"),
        ("after_8:abort", "its finish_reason is 'abort'"),
        ("after_8:stop", "after 8 of 64 tokens"),
        ("after_8:length", "after 8 of 64 tokens"),
        ("after_8:uncounted", "despite ignore_eos"),
        ("short_samples", "after 8 of 128 tokens"),
    ],
)
def test_no_figure_or_verdict_rests_on_an_incomplete_reply(compare, fault, words):
    code, found, printed = compare("none", fault, "--json", "--longest", 100)
    assert (code, found["verdict"], found["timings"]) == (2, "unjudged", [])
    assert re.fullmatch(f"minimax-plugin compare: the plugin server .*{words}.*", printed.splitlines()[-1])


def test_a_failed_drift_stands_when_a_timing_then_errs(compare):
    code, printed, errors = compare("none", "activation+stream_error", "--longest", 100)
    assert (code, printed.splitlines()[-1][:7], "out of memory" in errors) == (1, "Failed:", True)


@pytest.mark.parametrize("value", [-9999, 0, -1, 5])
def test_placeholders_for_log_probabilities_get_no_verdict(compare, value):
    code, found, _ = compare(f"always:{value}", f"always:{value}", "--json", "--longest", 100)
    assert (code, found["verdict"]) == (2, "unjudged")


def test_impossible_tokens_of_the_plugin_fail_even_if_stock_agrees_on_them():
    decode, prefill, impossible = [-1.05] * 100, [-1.0] * 100, [-9999.0] * 100
    assert (
        drift.verdict(drift.rows([Sample(10, decode, prefill, prefill, impossible, impossible)])) == "failed"
    )


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_nan_that_vllm_turns_into_http_400_is_judged_as_nan(compare, phase):
    for faults, expected in ((("none", f"nan_400_{phase}"), 1), ((f"nan_400_{phase}", "none"), 2)):
        code, printed, _ = compare(*faults, "--longest", 100)
        assert (code, "gave NaN or infinity" in printed) == (expected, True)


def test_the_checkpoints_sampling_defaults_do_not_apply(compare):
    compare("none", "none", "--longest", 100)
    scored = [each for side in compare.requests for each in side if each.get("logprobs")]
    keys = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    assert {tuple(map(each.get, keys)) for each in scored} == {(1, 1, -1, 0, 1)}


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        (({}, {"id": "renamed"}), "different models: fake and renamed"),
        (({"root": "/m2.5"}, {"root": "/m2.7"}), "different checkpoints: /m2.5 and /m2.7"),
    ],
)
def test_different_models_are_named_in_the_result(compare, listed, words):
    assert words in compare("none", "none", "--longest", 100, listed=listed)[1]
    assert words in compare("none", "none", "--longest", 100, "--json", listed=listed)[1]["notes"][-1]


@pytest.mark.parametrize(
    ("metrics", "expected", "words"),
    [
        (("", gauges(a=1)), 0, "show that the plugin runs router"),
        (("", ""), 0, "Nothing shows that the second server runs the plugin"),
        (("", gauges(a=0)), 2, "the plugin runs no part there"),
        (("sglang:cache_hit_rate 0\n",) * 2, 2, "the plugin runs no part there"),
        ((gauges(a=1), "minimax_plugin_part{junk\n"), 0, "The first server is not stock"),
    ],
)
def test_it_tells_two_stock_servers_where_their_metrics_can(compare, metrics, expected, words):
    code, printed, _ = compare("none", "none", "--longest", 100, metrics=metrics)
    assert (code, words in printed) == (expected, True)


def test_an_interval_that_tells_nothing_is_not_shown(compare, monkeypatch):
    times = itertools.cycle([10, 10, 10, 30, 10, 40])
    monkeypatch.setattr(latency, "_time", lambda *_: timing.Timing(next(times), 5))
    printed = compare("none", "none", "--longest", 100, "--concurrency=1")[1]
    assert re.search(r"TTFT, .* too few rounds to tell\nTPOT, .* \+0.0% to \+0.0%", printed)


def test_each_key_goes_only_to_the_server_that_it_is_named_for(compare, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-service")
    monkeypatch.setenv("CANARY", "for-the-canary")
    flags = ("--longest", 100, "--plugin-api-key-env", "CANARY")
    assert compare("none", "none", *flags, key=(None, "for-the-canary"))[0] == 0
    assert "for-" not in str(compare.headers[0])
    assert (
        compare("none", "none", "--longest", 100, "--api-key-env=CANARY", key=["for-the-canary"] * 2)[0] == 0
    )


def test_a_plot_that_cannot_be_written_leaves_no_file(compare, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")

    class FullDisk(io.FileIO):
        def write(self, data):
            super().write(bytes(data)[:100])
            raise OSError(errno.ENOSPC, "No space left on device")

    file, really_open = tmp_path / "a.svg", Path.open
    monkeypatch.setattr(
        Path,
        "open",
        lambda path, *how, **more: FullDisk(path, "x") if path == file else really_open(path, *how, **more),
    )
    code, _, printed = compare("none", "none", "--longest", 100, "--plot", file)
    assert (code, list(tmp_path.iterdir()), "a.svg" in printed.splitlines()[-1]) == (2, [], True)


def test_a_line_of_a_txt_file_is_sent_as_it_stands(compare, tmp_path):
    (tmp_path / "mine.txt").write_bytes(b"    def f(x):\r\n\tThe answer is \r\n")
    compare("none", "none", "--prompts", tmp_path / "mine.txt")
    assert [each["prompt"] for each in compare.requests[0][1:3]] == ["    def f(x):", "\tThe answer is "]


def test_one_server_twice_is_refused(capsys):
    assert main(["compare", "127.0.0.1:9", "http://127.0.0.1:9/v1/"]) == 2
    assert "both URLs are" in capsys.readouterr().err


def test_the_plot_shows_both_tables_and_overwrites_nothing(compare, tmp_path):
    pytest.importorskip("matplotlib")
    code, printed, _ = compare("none", "one_piece", "--longest", 100, "--plot", tmp_path / "a.svg")
    assert (code, "not measured: an answer came in one piece" in printed) == (0, True)
    assert all(words in (tmp_path / "a.svg").read_text() for words in ("decode below 2,048", "TTFT, "))
    code, _, printed = compare("none", "none", "--plot", tmp_path / "a.svg")
    assert (code, "exists; name a new file" in printed, compare.requests) == (2, True, ([], []))
    assert compare("none", "ignores", "--longest", 100, "--plot", tmp_path / "b.svg")[0] == 2
    assert "log-probabilities: not measured" in (tmp_path / "b.svg").read_text()


def test_advice_to_install_needs_no_checkout():
    with pytest.raises(CannotRun, match=r"run: pip install 'lm-eval\[api\]>=[\d.]+'$"):
        require("no_such_package", "accuracy")


def test_ttft_and_tpot_come_from_each_prompts_arrivals():
    choices = [{"index": index, "text": str(index)} for index in (1, 0, 0, 0, 1)]
    choices[3]["finish_reason"] = choices[4]["finish_reason"] = "length"
    lines = events([{"choices": [choice]} for choice in choices], done=False).split("\n\n")[:-1]
    arrivals = zip(itertools.count(1000, 1000), [": ping", *lines, "data: [DONE]"])
    assert timing.timed(arrivals, {"prompt": ["a", "b"], "max_tokens": 3}) == [
        ("000", (3000, 1000)),
        ("11", (2000, 2000)),
    ]
    usage = 'data: {"choices": [], "usage": {"completion_tokens": 2}}'
    arrivals = zip(itertools.count(1000, 1000), [lines[1], lines[3].replace("length", "stop"), usage])
    assert timing.timed(arrivals, {"max_tokens": 64}) == [("00", (1000, 1000))]


def test_each_line_is_stamped_as_it_arrives(monkeypatch):
    monkeypatch.setattr(client, "time", SimpleNamespace(perf_counter=itertools.count(7).__next__))
    request = {"model": "fake", "prompt": [1, 2], "max_tokens": 2, "stream": True}
    with serving("none", kind=Scorer) as server:
        lines = client.Client(server.url).timed_lines(request)
    assert server.requests == [request]
    assert [when for when, line in lines if "text" in line] == [1000, 3000]


def test_bench_serve_times_its_requests_the_same_way():
    prompt = [weights.WORDS[0]]
    chunks = [{"choices": [{"index": 0, "text": text}]} for text in (side.continuation(prompt, 2), "")]
    chunks[-1]["choices"][0]["finish_reason"] = "length"
    lines = list(zip(itertools.count(1000, 1000), events(chunks, done=False).splitlines()))
    server = SimpleNamespace(client=SimpleNamespace(timed_lines=lambda _: lines), failure=CannotRun)
    asked = side.Side(SimpleNamespace(model="m"), server, None)
    assert asked.ask([prompt], 2) == (1000, 2000)
    with pytest.raises(CannotRun, match="not what its weights give"):
        asked.ask([[weights.WORDS[1]]], 2)
    with pytest.raises(CannotRun, match="without a finish_reason"):
        asked.ask([prompt, prompt], 2)


def test_the_servers_take_turns_and_the_change_is_the_plugins(compare, monkeypatch):
    order = []

    def scripted(asked, *_):
        order.append(asked.name)
        return timing.Timing(
            *((999, 999) if len(order) <= 2 else (10, 4) if asked.name == "stock" else (9, 5))
        )

    monkeypatch.setattr(latency, "_time", scripted)
    rows = compare("none", "none", "--json", "--longest", 100, "--concurrency=1")[1]["timings"]
    assert order == ["plugin", "stock", "stock", "plugin", "plugin", "stock"]
    assert [(row["stock"], row["plugin"], round(row["change"], 3)) for row in rows] == [
        (10, 9, -0.1),
        (4, 5, 0.25),
    ]


def test_the_users_own_prompts(compare, tmp_path):
    (tmp_path / "mine.txt").write_text("One of mine\n")
    code, printed, _ = compare("none", "blocks", "--prompts", tmp_path / "mine.txt")
    assert (code, "M3's choice of blocks is untested" in printed) == (0, True)
    assert re.search(r"decode below 2,048 +512 ", printed)
    (tmp_path / "mine.txt").write_text("One of mine\n" + "x" * 2048)
    assert compare("none", "blocks", "--prompts", tmp_path / "mine.txt")[0] == 1
    for length, words in (
        (20_400, "has 20,400 tokens, and there is room for 1 to 20,320"),
        (30_000, "too long"),
    ):
        (tmp_path / "mine.txt").write_text("One of mine\n" + "x" * length)
        code, _, printed = compare("none", "none", "--prompts", tmp_path / "mine.txt")
        assert (code, words in printed, "line 2 of" in printed) == (2, True, True)


@pytest.mark.parametrize("name", ["a.txt", "a.JSONL"])
@pytest.mark.parametrize(
    ("mark", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r"), ("", "\n \n\t\n\ufeff")]
)
def test_a_prompt_file_reads_alike_however_it_is_saved(tmp_path, name, mark, end):
    prompts = ["Où\u2028est?", 'Say "hi"']
    lines = (
        prompts
        if name == "a.txt"
        else [json.dumps(prompts[0], ensure_ascii=False), json.dumps({"id": 1, "prompt": prompts[1]})]
    )
    (tmp_path / name).write_bytes((mark + end.join(lines) + end).encode())
    assert list(read_prompts(tmp_path / name).values()) == prompts


BAD_FILES = [
    ("a.csv", b"a", "takes a .txt or .jsonl file"),
    ("a.txt", None, "is not a file"),
    ("a.txt", b"\r\n \n", "holds no prompt"),
    ("a.txt", "café".encode("cp1252"), "not UTF-8 text (byte 3)"),
    ("a.txt", "a".encode("utf-16"), "save it as UTF-8"),
    ("a.txt", "a".encode("utf-16-le"), "NUL bytes"),
    ("a.txt", b"a\n" * 257, "over 256 prompts"),
    ("a.txt", b"a" * (2**24 + 1), "over 16 MiB"),
    ("a.jsonl", b'"a"\n\n{\n', "line 3 of"),
    ("a.jsonl", b"[" * 10**5, "too deep"),
    ("a.jsonl", b'{"messages": []}', "has no prompt"),
    ("a.jsonl", b'"\\ud83d"', "half a character, \\ud83d"),
]


@pytest.mark.parametrize(("name", "data", "words"), BAD_FILES, ids=[words for *_, words in BAD_FILES])
def test_a_bad_prompt_file_is_refused_before_any_request(tmp_path, capsys, name, data, words):
    if data:
        (tmp_path / name).write_bytes(data)
    assert main(["compare", "127.0.0.1:9", "127.0.0.1:9", "--prompts", str(tmp_path / name)]) == 2
    printed = capsys.readouterr().err
    assert (words in printed, printed.count("\n")) == (True, 1)
