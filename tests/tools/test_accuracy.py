import json
from types import SimpleNamespace

import pytest

from minimax_plugin.tools.cli import main
from minimax_plugin.tools.errors import CannotRun
from minimax_plugin.tools.smoke.accuracy import Score, evaluate, verdicts
from minimax_plugin.tools.smoke.recipe import Accuracy

TASK = """
task: first_vowel
dataset_path: json
dataset_kwargs: {{data_files: {{test: {data}}}, cache_dir: {cache}}}
test_split: test
fewshot_split: test
output_type: generate_until
doc_to_text: "Say {{{{word}}}}"
doc_to_target: a
generation_kwargs: {{until: ["?"], max_gen_toks: 8, do_sample: false}}
filter_list:
  - name: vowel
    filter: [{{function: regex, regex_pattern: "([ai])"}}, {{function: take_first}}]
metric_list: [{{metric: exact_match, aggregation: mean, higher_is_better: true}}]
"""
RECIPE = """
extends = "tiny-m2-transformers"

[accuracy]
task = "first_vowel"
task_folder = "."
metric = "exact_match,vowel"
shots = 2
"""


@pytest.mark.parametrize(
    ("off", "on", "published", "expected"),
    [
        (0.92, 0.91, 0.92, ["passed", "passed"]),
        (0.92, 0.88, None, ["failed", "skipped"]),
        (0.50, 0.50, 0.92, ["passed", "failed"]),
        (0.0, 0.0, 0.92, ["skipped", "failed"]),
    ],
)
def test_verdicts(off, on, published, expected):
    results = verdicts(Score(off, 0.0075), Score(on, 0.0075), published)
    assert [result.verdict for result in results] == expected


def test_lm_eval_gets_nothing_that_is_set_for_another_service(tmp_path, monkeypatch):
    for name in ("API_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "for-another-service")
    (tmp_path / "lm_eval.py").write_text(
        "import os; open('seen', 'w').write(str([v for k, v in os.environ.items() if 'OPEN' in k])); exit(1)"
    )
    monkeypatch.chdir(tmp_path)
    server = SimpleNamespace(url="http://127.0.0.1:9", require_alive=lambda: None)
    with pytest.raises(CannotRun, match="lm_eval exited with code 1"):
        evaluate(
            Accuracy(task="task"),
            server,
            SimpleNamespace(model="m", client=SimpleNamespace(seconds=1)),
            tmp_path,
        )
    leaked = "for-another-service" in (tmp_path / "seen").read_text()
    assert not leaked


def test_a_metric_that_should_be_low_is_not_judged_as_a_score(tmp_path, monkeypatch):
    report = {
        "results": {"task": {"perplexity,none": 900.0, "perplexity_stderr,none": 1.0}},
        "higher_is_better": {"task": {"perplexity": False}},
    }
    (tmp_path / "scores").mkdir()
    (tmp_path / "scores" / "results.json").write_text(json.dumps(report))
    (tmp_path / "lm_eval.py").touch()
    monkeypatch.chdir(tmp_path)
    server = SimpleNamespace(url="unused", require_alive=lambda: None)
    tested = SimpleNamespace(model="m", client=SimpleNamespace(seconds=1))
    with pytest.raises(CannotRun, match="a lower perplexity is better"):
        evaluate(Accuracy(task="task", metric="perplexity"), server, tested, tmp_path)


def test_lm_eval_scores_a_real_server_with_the_plugin_off_and_on(
    reference_device, tmp_path, monkeypatch, capsys
):
    pytest.importorskip("lm_eval")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    data = tmp_path / "words.jsonl"
    data.write_text("".join(json.dumps({"word": letter}) + "\n" for letter in "bcdfghjklmnp"))
    (tmp_path / "task.yaml").write_text(TASK.format(data=data, cache=tmp_path / "cache"))
    (tmp_path / "recipe.toml").write_text(RECIPE)

    code = main(["smoke", str(tmp_path / "recipe.toml"), "--json"])
    out, err = capsys.readouterr()
    assert code == 0, err
    ran, compared, _ = json.loads(out)["checks"]
    assert ran["detail"].startswith("router (left to the engine: gate: its hidden states are torch.float32")
    assert compared["verdict"] == "passed"
    on, off = (part.split()[1] for part in compared["detail"].split(", "))
    assert on == off
    assert 0 < float(on) < 1
