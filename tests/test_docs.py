import re

import pytest

from docs import publish
from minimax_plugin.tools.bench import stored

ROOT = publish.DOCS.parent


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_the_figures_are_those_of_the_stored_result(page):
    runs, text = stored.read(publish.DOCS / "performance.json"), page.read_text("utf-8")
    assert publish.redrawn(page, runs) == text, "run: python -m docs.publish"
    next(run for run in runs if run["servers"])["servers"][0]["change"] += 0.5
    assert publish.redrawn(page, runs) != text


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *publish.DOCS.glob("*.md")], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
