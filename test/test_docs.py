"""The code that people read first must run."""

import doctest
import importlib
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import jaxrk_plus

ROOT = Path(__file__).parents[1]
MODULES = [m.name for m in pkgutil.walk_packages(jaxrk_plus.__path__, "jaxrk_plus.")]
PAGES = [
    p
    for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in p.read_text("utf-8")
]


@pytest.mark.slow
def test_docstring_examples():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(r.attempted for r in results) > 0 == sum(r.failed for r in results)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": "page"})


def test_quick_start_classifies_digits(capsys):
    runpy.run_path(str(ROOT / "examples" / "quick_start.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert float(re.search(r"test error +([\d.]+)%", printed)[1]) < 3
    assert "GaussianKernel" in printed


def test_the_core_does_not_import_scikit_learn():
    script = "import sys, jaxrk_plus.models.klr; assert 'sklearn' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
