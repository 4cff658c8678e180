"""The manual's examples succeed, and its relative links resolve.

Blocks fenced as `python` or `sh` are executed; `console` and `text` blocks are not.
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
# Stop at the first failure, and report its line number in the page.
SHELL_PROLOGUE = "set -eo pipefail; trap 'echo \"failed on line $LINENO\" >&2' ERR"


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def extract_script(text, language):
    """Return the blocks of one language, padded so that line numbers match the page."""
    lines = [""] * (text.count("\n") + 1)
    for block in FENCE.finditer(text):
        if block[2] == language:
            first_line = text.count("\n", 0, block.start(3))
            for line_index, line in enumerate(block[3].splitlines(), first_line):
                lines[line_index] = line.removeprefix(block[1])
    return "\n".join(lines)


def list_pages_with(language):
    return [page for page in PAGES if extract_script(read_page(page), language).strip()]


def run_script(program, source, directory):
    (directory / "page").write_text(source, encoding="utf-8")
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    process = subprocess.run(
        [program, "page"],
        cwd=directory,
        env=os.environ | {"PATH": path, "MPLBACKEND": "agg"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr


def list_anchors(text):
    """Return the anchors that GitHub generates for the headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list_pages_with("python"))
def test_python_examples_succeed(page, tmp_path):
    run_script(sys.executable, extract_script(read_page(page), "python"), tmp_path)


@pytest.mark.parametrize("page", list_pages_with("sh"))
def test_shell_examples_succeed(page, tmp_path):
    run_script("bash", SHELL_PROLOGUE + extract_script(read_page(page), "sh"), tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_pages_use_no_alias_of_executed_language(page):
    languages = {block[2] for block in FENCE.finditer(read_page(page))}
    assert not languages & {"py", "python3", "pycon", "bash", "shell"}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", read_page(page)))
    for link in re.findall(r"\]\(([^)\s]+)", prose):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = (ROOT / page).parent / unquote(url.path) if url.path else ROOT / page
        assert target.exists(), link
        if url.fragment and target.suffix == ".md":
            assert unquote(url.fragment) in list_anchors(read_page(target)), link


@pytest.mark.parametrize(
    ("program", "language", "prologue", "statement"),
    [(sys.executable, "python", "", "1 / 0"), ("bash", "sh", SHELL_PROLOGUE, "false")],
    ids=["python", "sh"],
)
def test_failing_example_reports_page_line(program, language, prologue, statement, tmp_path):
    text = f"# Title\n\n- item\n  ```{language}\n  {statement}\n  ```\n\n```{language}\nx=1\n```\n"
    with pytest.raises(AssertionError, match="line 5"):
        run_script(program, prologue + extract_script(text, language), tmp_path)
