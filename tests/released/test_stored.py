"""Stored data opens whole. A sample's name ends in its format's version. Never edit one: add the next."""

import json
import shutil
import threading
from pathlib import Path

import pytest

from minimax_plugin.engines.core.status import living_workers
from minimax_plugin.engines.transformers import apply
from minimax_plugin.tools.bench import stored, table
from minimax_plugin.tools.cli import main
from minimax_plugin.tools.smoke.recipe import load_recipe

from ..tools.fake_server import Fake, gauges

HERE = Path(__file__).parent
STATUS_FILES = ("status-1.json", "status-2.json")


def sample(name):
    return json.loads((HERE / name).read_text("utf-8"))


@pytest.mark.parametrize("name", STATUS_FILES)
def test_a_stored_status_file(name, tmp_path, capsys):
    shutil.copy(HERE / name, tmp_path)
    assert living_workers(tmp_path) == [sample(name)]
    with Fake(0, "none") as server:
        process = sample(name)["process"]
        server.metrics = gauges(**{f"{process['machine'].split()[0]}-{process['pid']}": 1})
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        main(["smoke", "--url", server.url, "--status-dir", str(tmp_path), "--json"])
        server.shutdown()
    result = json.loads(capsys.readouterr().out)
    assert {"checks", "passed", "failed", "skipped", "error"} <= set(result)
    ran = result["checks"][0]
    assert (ran["name"], ran["verdict"]) == ("plugin ran", "passed")
    assert all(part in ran["detail"] for part in ("router", "swiglu", "indexer"))


def test_a_new_status_file_has_every_released_key_and_the_gauge(tiny, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setenv("MINIMAX_PLUGIN_STATUS_DIR", str(tmp_path))
    apply(transformers.AutoModelForCausalLM.from_pretrained(tiny["m2"]), "minimax:router")
    (file,) = tmp_path.glob("*.json")
    written = json.loads(file.read_text())
    for released in map(sample, STATUS_FILES):
        assert set(released) <= set(written)
        assert set(released["process"]) <= set(written["process"])
        assert set(released["parts"][0]) <= set(written["parts"][0])
    gauge = 'minimax_plugin_part{part="router",rank="0",role="target",worker="'
    assert gauge in file.with_suffix(".prom").read_text()


def test_a_stored_benchmark_result():
    for run, released in zip(stored.read(HERE / "bench-1.json"), sample("bench-1.json")["runs"], strict=True):
        assert run.items() >= released.items()


def test_a_run_is_compared_with_a_stored_benchmark_result():
    runs = stored.read(HERE / "bench-1.json")
    for run in runs:
        compared = stored.compare(run, [run, *runs])
        assert all(row["stored"] == row["now"] for row in compared)
        assert not compared or "+0.0%" in table.render({**run, "missing": {}, "compared": compared})


def test_a_stored_recipe():
    recipe = load_recipe(str(HERE / "recipe-1.toml"))
    assert (recipe.engine, recipe.model, recipe.plugin) == ("vllm", "some/name", "minimax:router,indexer")
    assert (recipe.about, recipe.has_run) == ("Stored by an operator.", "Yes.")
    assert (recipe.nodes, recipe.ready_seconds, recipe.context, recipe.trained) == (2, 600, 4096, False)
    assert recipe.environment == {"NCCL_DEBUG": "WARN", "SOME_SWITCH": "1"}
    assert recipe.flags.items() >= {"tensor-parallel-size": 4, "language-model-only": False}.items()
    assert (recipe.flags["block-size"], recipe.flags["cudagraph-capture-sizes"]) == (128, [1, 2])
    assert recipe.flags["attention-config"] == {"indexer_kv_dtype": "fp8"}
    assert vars(recipe.accuracy) == {
        **{"task": "gsm8k_cot", "metric": "exact_match,strict-match", "shots": 0},
        **{"limit": 50, "published": 0.92, "task_folder": str(HERE)},
    }
