import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from docs import headline, publish
from minimax_plugin import tuning
from minimax_plugin.engines.core.expert_sizes import params_per_token, scaled_sizes
from minimax_plugin.tools.bench import experts, serve, stored, table
from minimax_plugin.tuning.schema import experts_key

ROOT = publish.DOCS.parent


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_the_figures_are_those_of_the_stored_result(page):
    runs, text = stored.read(publish.DOCS / "performance.json"), page.read_text("utf-8")
    assert publish.redrawn(page, runs) == text, "run: python -m docs.publish"
    next(row for run in runs for row in run["servers"] if row["what"] in headline.COLUMNS)["change"] += 0.5
    assert publish.redrawn(page, runs) != text


def test_the_readmes_plot_was_drawn_from_the_stored_result():
    rows = publish.gather(stored.read(publish.DOCS / "performance.json"), "servers")
    with Image.open(publish.DOCS / "headline.png") as picture:
        assert picture.text["Description"] == headline.checksum(rows), "run: python -m docs.publish"


def test_no_stored_server_is_slower_by_more_than_2_percent_or_its_interval():
    rows = publish.gather(stored.read(publish.DOCS / "performance.json"), "servers")
    assert rows
    assert [table.label(row) for row in rows if row["change"] > 0.02 and row["low"] > 0] == []


def test_a_published_row_replaces_the_stored_one_with_its_label(tmp_path):
    result = Path(shutil.copy(publish.DOCS / "performance.json", tmp_path))
    before = stored.read(result)
    firsts = {key: [publish.gather(before, key)[0]] for key in stored.TABLES}
    (new := tmp_path / "new.json").write_text(json.dumps({"card": "A card", "versions": {}, **firsts}))
    publish.add([new], result)
    for key in stored.TABLES:
        old, now = (publish.gather(runs, key) for runs in (before, stored.read(result)))
        assert now == [{**old[0], "card": "A card"}, *old[1:]]


def test_servers_are_listed_in_the_benchmarks_order_and_unknown_ones_last():
    server, whats = serve.PAIRS[0].label, ["renamed", "16 agents at once, mean TTFT", "TPOT, concurrency 16"]
    runs = [{"card": "A card", "servers": [{"server": server, "what": what}]} for what in whats]
    assert [row["what"] for row in publish.gather(runs, "servers")] == whats[::-1]


def test_every_set_up_that_bench_times_fits_the_readmes_table_and_plot(tmp_path):
    timed = {"card": "NVIDIA H200", "change": -0.1, "low": -0.2, "high": 0.1}
    rows = [{"server": case.pair.label, "what": case.workload.name, **timed} for case in serve.cases()]
    lines = headline.table(rows).splitlines()[2:]
    assert [line.count("~-10%") for line in lines] == [5, 4, 5, 4, 3]  # Only M3 without drafts has 1M.
    headline.plot(rows, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *publish.DOCS.glob("*.md")], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_no_size_that_the_experts_take_over_is_slower_in_the_stored_result():
    runs, compared = stored.read(publish.DOCS / "performance.json"), 0
    times = {row["shape"]: row["microseconds"] for row in publish.gather(runs, "rows")}
    for problem in (each for each in experts.problems() if each.setup.layout):
        setup = problem.setup
        key = experts_key(setup.weight_format, setup.layout, setup.ep > 1)
        timed = tuning.shipped("NVIDIA H200").expert_sizes(
            key, setup.engine.lower(), setup.model.name.lower()
        )
        params = params_per_token(setup.slots, setup.model.hidden, setup.width, setup.ep)
        if scaled_sizes(timed, True, params).include(problem.tokens):
            assert times[problem.label]["ours"] < times[problem.label]["default"], problem.label
            compared += 1
    assert compared > 80
