"""The layout, and the program as it is installed."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.models import save_text_model

ROOT = Path(__file__).parents[1]
LINKED = ["conf", "decoding", "engine", "experiments", "kernels"]


def call(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_of(folder):
    return [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]


@pytest.fixture
def checkout(tmp_path):
    """A copy of the sources, since building leaves files behind."""
    copy = tmp_path / "checkout"
    for name in ["decodelab", *LINKED]:
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "run.py"):
        shutil.copy(ROOT / name, copy)
    return copy


def install_and_run(source, folder):
    """Returns the metrics of `decodelab decoding=beam_hf`, run outside any checkout."""
    site = folder / "site"
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"
    call(*pip, "--target", site, source, cwd=folder)
    arguments = f"model.name={save_text_model(folder / 'model')}", "generation.max_new_tokens=4", "output_dir=out"
    printed = call(site / "bin" / "decodelab", "decoding=beam_hf", *arguments, cwd=folder, PYTHONPATH=str(site))
    assert "12 of 12 equal to HF" in printed
    return json.loads((folder / "out" / "metrics.json").read_text())


@pytest.mark.extended
def test_the_wheel_is_the_tree_under_one_name_and_runs(checkout, tmp_path):
    tree = {f"decodelab/{path.relative_to(checkout)}" for name in LINKED for path in files_of(checkout / name)}
    tree |= {path.relative_to(checkout).as_posix() for path in files_of(checkout / "decodelab")}
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=checkout)
    (wheel,) = (checkout / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == tree
    assert install_and_run(wheel, tmp_path)["commit"] is None


@pytest.mark.extended
def test_a_git_url_installs_and_runs(checkout, tmp_path):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
        call(*git, *step, cwd=checkout)
    commit = call(*git, "rev-parse", "HEAD", cwd=checkout).strip()
    assert install_and_run(f"git+{checkout.as_uri()}", tmp_path)["commit"] == commit


@pytest.mark.extended
def test_a_clone_without_links_says_to_install_and_builds(checkout):
    for name in LINKED:
        (checkout / "decodelab" / name).unlink()
        (checkout / "decodelab" / name).write_text(f"../{name}")
    done = subprocess.run([sys.executable, "run.py"], cwd=checkout, capture_output=True, text=True)
    assert "install it with `pip install .`" in done.stderr
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=checkout)
    with zipfile.ZipFile(next((checkout / "dist").iterdir())) as archive:
        assert "decodelab/engine/engine.py" in archive.namelist()


def test_kernels_is_no_top_level_package():
    """transformers imports a package of that name from PyPI, and fails on finding ours in the working folder."""
    assert not (ROOT / "kernels" / "__init__.py").exists()


@pytest.mark.extended
def test_the_engine_runs_without_triton():
    program = (
        "import sys; sys.modules['triton'] = None\n"
        "from decodelab import BeamHF, Engine\n"
        "from tests.models import tiny\n"
        "print(len(Engine(tiny()).generate([[1, 2]], BeamHF(2), max_new_tokens=5)[0].outputs[0].token_ids))"
    )
    assert call(sys.executable, "-c", program, cwd=ROOT).strip() == "5"
