"""The examples, and the code in the README and the docs, run as they are written."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pymc as pm
import pytest

import pymc_pg as pg

ROOT = Path(__file__).parent.parent
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
EXAMPLES = {path.stem: path for path in sorted(ROOT.glob("examples/*.py"))}
# The blocks of one page, in order, form one script.
PAGE_SCRIPTS = {
    path.name: script
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (script := "\n".join(CODE_BLOCK.findall(path.read_text("utf-8"))))
}
MULTIPROCESS_SCRIPTS = {
    name: code
    for name, code in (PAGE_SCRIPTS | {name: path.read_text("utf-8") for name, path in EXAMPLES.items()}).items()
    if re.search(r"pm\.sample\(|\.fit\(|pg\.compare\(", code)
}
# PyMC's default number of workers is half the number of CPUs, so small machines would never start any.
TWO_WORKERS = "import pymc.sampling.mcmc\npymc.sampling.mcmc._cpu_count = lambda: 2\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def write_script(code):
    path = Path("script.py")
    path.write_text(code, "utf-8")
    return str(path)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_saves_its_figure(name):
    runpy.run_path(str(EXAMPLES[name]), run_name="__main__")
    assert plt.imread(f"{name}.png").std() > 0


def test_the_gallery_shows_every_example():
    page = (ROOT / "docs/gallery.md").read_text("utf-8")
    assert sorted(re.findall(r"\(figures/(\w+)\.png\)", page)) == list(EXAMPLES)
    assert all((ROOT / f"docs/figures/{name}.png").exists() for name in EXAMPLES)


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert sorted(re.findall(r":: pymc_pg\.(\w+)", page)) == sorted(pg.__all__)


@pytest.mark.parametrize("name", PAGE_SCRIPTS)
def test_a_page_runs(name):
    assert "pg" in runpy.run_path(write_script(PAGE_SCRIPTS[name]), run_name="__main__")


@pytest.mark.parametrize("name", MULTIPROCESS_SCRIPTS)
def test_a_worker_can_import_the_script_without_starting_workers(name, monkeypatch):
    sample = pm.sample

    def sample_in_one_process(*arguments, **keywords):
        assert keywords.get("cores") == 1, "pm.sample is called outside a __main__ guard"
        return sample(*arguments, **keywords)

    monkeypatch.setattr(pm, "sample", sample_in_one_process)
    runpy.run_path(write_script(MULTIPROCESS_SCRIPTS[name]), run_name="__mp_main__")


@pytest.mark.parametrize("name", ["README.md", "quickstart"])
def test_a_script_runs_with_two_workers(name):
    script = write_script(TWO_WORKERS + MULTIPROCESS_SCRIPTS[name])
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "in 2 jobs" in process.stderr
