import pytest

from docs import publish
from minimax_plugin.tools.bench import stored


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_the_figures_are_those_of_the_stored_result(page):
    runs, text = stored.read(publish.DOCS / "performance.json"), page.read_text("utf-8")
    assert publish.redrawn(page, runs) == text, "run: python -m docs.publish"
    next(run for run in runs if run["servers"])["servers"][0]["change"] += 0.5
    assert publish.redrawn(page, runs) != text
