"""The manual's examples run, and its links lead somewhere."""

import json
import re
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def name(path):
    return path.name


def cells(notebook):
    return json.loads(notebook.read_text("utf-8"))["cells"]


def prose(path):
    if path.suffix == ".ipynb":
        return "\n".join("".join(c["source"]) for c in cells(path) if c["cell_type"] == "markdown")
    return FENCE.sub("", path.read_text("utf-8"))


def examples(page):
    """Each Python block's marker and code, padded so that a traceback gives the page's line."""
    text = page.read_text("utf-8")
    return [
        (block[1], "\n" * text.count("\n", 0, block.start(2)) + block[2])
        for block in FENCE.finditer(text)
        if block[1].startswith("py")
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name)
def test_examples_run(page, tmp_path, monkeypatch, request):
    """A block that opens with `python no-run` is only checked for syntax."""
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    request.addfinalizer(lambda: plt.close("all"))
    namespace = {"__name__": "__main__"}
    for marker, source in examples(page):
        assert marker in ("python", "python no-run")
        code = compile(source, str(page), "exec")
        if marker == "python":
            exec(code, namespace)


@pytest.mark.parametrize("path", PAGES + NOTEBOOKS, ids=name)
def test_relative_links_resolve(path):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(path)):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_architecture_names_real_files():
    paths = re.findall(r"`([\w.]+/[\w./]*)`", prose(ROOT / "docs/architecture.md"))
    assert paths
    assert not [
        p for p in paths if not (ROOT / p).exists() and not (ROOT / "omle_jax" / p).exists()
    ]


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=name)
def test_notebooks_are_stored_without_outputs(notebook):
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells(notebook))
