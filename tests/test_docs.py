"""The docs' code runs, their links lead somewhere, and the reference names every argument."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tensorkiln as tk

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.name == "README.md" else [pytest.mark.slow])
        for page in PAGES
        if code_of(page)
    ],
)
def test_a_pages_code_runs_as_one_script(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", [name for name in tk.__all__ if name.islower()])
def test_the_reference_names_every_argument(name):
    section = (ROOT / "docs" / "api.md").read_text().split(f"\n## {name}\n")[1].split("\n## ")[0]
    arguments = inspect.signature(getattr(tk, name)).parameters
    assert [each for each in arguments if not re.search(rf"[`( ]{each}[`,=]", section)] == []
