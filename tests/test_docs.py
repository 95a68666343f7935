"""The manual's examples run, its links lead somewhere, and the public names are documented.

A page's ```python blocks run in order, in one namespace and an empty folder. One that needs a GPU, data
files or an optional package is fenced ```python skip, and is only compiled.
"""

import inspect
import re
import sys
import textwrap
import types
from functools import cached_property
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import matplotlib.pyplot as plt
import nbformat
import pytest

import bayesmeta as bm
from bayesmeta.inference.analysis import SAMPLERS
from bayesmeta.planning import dynamic

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^ *```(?P<info>[^\n]*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)


def page_name(path):
    return path.relative_to(ROOT).as_posix()


def examples(page):
    """Each Python block, padded so that tracebacks give the page's line numbers, and whether it is to run."""
    text = page.read_text(encoding="utf-8")
    for block in FENCE.finditer(text):
        if block["info"].split()[:1] == ["python"]:
            padding = "\n" * text.count("\n", 0, block.start("code"))
            yield padding + textwrap.dedent(block["code"]), "skip" not in block["info"].split()


def prose(page):
    if page.suffix == ".ipynb":
        cells = nbformat.read(page, as_version=4).cells
        return "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=page_name)
@mock.patch.dict(SAMPLERS)  # the recipes add to this table and to PLANNERS
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dynamic, "PLANNERS", list(dynamic.PLANNERS))
    script = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)  # as in a user's script, for pickling's sake
    try:
        for source, runs in examples(page):
            code = compile(source, page, "exec")
            if runs:
                exec(code, vars(script))
    finally:
        plt.close("all")


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("tutorials/*.ipynb"))], ids=page_name)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)[^)]*\)", re.sub(r"`[^`]*`", "", prose(page))):
        parts = urlsplit(link)
        if not parts.scheme:
            target = page.parent / unquote(parts.path) if parts.path else page
            heading = unquote(parts.fragment) if target.suffix == ".md" else ""
            if not target.exists() or (heading and heading not in anchors(target)):
                broken.append(link)
    assert not broken


def has_docstring(thing):
    """Dataclasses and named tuples make up a docstring from their signature, which doesn't count."""
    return bool(thing.__doc__) and not thing.__doc__.startswith(f"{getattr(thing, '__name__', '')}(")


def undocumented(name, thing):
    if not has_docstring(thing):
        yield name
    if inspect.isclass(thing):
        own = [vars(base) for base in thing.__mro__ if base.__module__.startswith("bayesmeta")]
        for member in {member for members in own for member in members if not member.startswith("_")}:
            versions = [members[member] for members in own if member in members]
            method = inspect.isfunction(versions[0]) or isinstance(
                versions[0], property | cached_property | classmethod | staticmethod
            )
            if method and not any(version.__doc__ for version in versions):  # an override inherits its text
                yield f"{name}.{member}"


@pytest.mark.parametrize("module", [bm, bm.policies, bm.problems, bm.search], ids=lambda module: module.__name__)
def test_public_names_have_docstrings(module):
    missing = [found for name in module.__all__ for found in undocumented(name, getattr(module, name))]
    assert not missing, ", ".join(sorted(missing))
