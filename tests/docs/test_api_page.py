import runpy
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def test_api_page_matches_docstrings():
    actual = (DOCS_DIRECTORY / "api.md").read_text(encoding="utf-8")
    assert actual == runpy.run_path(DOCS_DIRECTORY / "build_api.py")["render_page"](), (
        "run docs/build_api.py"
    )
