"""The manual's paths lead somewhere, and its reading path can be read in an afternoon."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "tests/README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_reading_path_has_under_5000_lines():
    page = (ROOT / "docs/architecture.md").read_text()
    table = page.partition("## Reading path")[2].partition("| step |")[2].partition("\n## ")[0]
    files = [ROOT / "minivllm" / name for name in re.findall(r"`([\w/]+\.py)`", table)]
    assert len(files) > 30
    assert sum(len(file.read_text().splitlines()) for file in files) < 5000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_source_file_that_a_page_names_exists(page):
    named = re.findall(r"[`(]((?:[\w.]+/)+\w+\.py)[`)]", page.read_text())
    bases = (ROOT, ROOT / "minivllm", page.parent)
    assert [name for name in named if not any((base / name).exists() for base in bases)] == []
