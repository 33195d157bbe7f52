"""Imports point one way: between the top-level folders, and between the packages inside each."""

import ast
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LINKED = ["conf", "decoding", "engine", "experiments", "kernels"]
ENGINE = "base text inputs results kv architectures fusion models runner state processors protocol scheduling step"
ENGINE += " records core programs parallel"
EXPERIMENTS = "config data runs hf metrics scoring parity measuring bench decode"

# Each may import itself and those before it. A folder's own files come after its packages.
LAYERS = [
    "kernels",
    *(f"engine.{name}" for name in ENGINE.split()),
    "engine",
    "decoding",
    "reward",
    "hf",
    "testing",
    "",
    "integrations",
    *(f"experiments.{name}" for name in EXPERIMENTS.split()),
    "experiments",
]
FOR_STRATEGIES = {"engine.base", "engine.inputs", "engine.results", "engine.protocol", "decoding"}
FOR_EXPERIMENTS = {"hydra", "omegaconf", "wandb"}
# A request names its strategy in an annotation, which never runs.
ANNOTATIONS = {(f"engine/inputs/{name}.py", "engine.protocol") for name in ("request", "request_spec")}
MOST_FILES = 14


def layer_of(module):
    """`module` is a dotted name below `decodelab`."""
    return max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len, default="")


def sources(root):
    """Each file, with the dotted name of its package. The links in decodelab/ lead to the other folders."""
    for top in ("decodelab", *LINKED):
        for path in (root / top).rglob("*.py"):
            parts = path.relative_to(root).parent.parts
            if top != "decodelab" or parts[1:2] not in [(name,) for name in LINKED]:
                yield path, ".".join(parts[top == "decodelab" :])


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)


def is_allowed(file, own, module):
    top, _, rest = module.partition(".")
    if top != "decodelab":
        return bool(top) and (own.startswith("experiments") or top not in FOR_EXPERIMENTS)
    other = layer_of(rest)
    if own == "decoding":
        return other in FOR_STRATEGIES
    return LAYERS.index(other) <= LAYERS.index(own) or (file, other) in ANNOTATIONS


def wrong_imports(root):
    found = []
    for path, package in sources(root):
        file = path.relative_to(root).as_posix()
        found += [f"{file}: {name}" for name in imports(path) if not is_allowed(file, layer_of(package), name)]
    return found


def test_imports_point_one_way():
    assert wrong_imports(ROOT) == []


@pytest.mark.parametrize(
    ("file", "module"),
    [
        ("engine/kv/pool.py", "decodelab.engine.scheduling.job"),
        ("engine/core/loop.py", "decodelab.decoding.greedy"),
        ("engine/core/loop.py", "decodelab.Engine"),
        ("engine/core/loop.py", "hydra.utils"),
        ("kernels/norm.py", "decodelab.engine.base.checks"),
        ("decoding/greedy.py", "decodelab.engine.kv.pool"),
        ("decodelab/hf/outputs.py", "decodelab.testing.toy"),
        ("experiments/metrics/cost.py", "decodelab.experiments.scoring.scores"),
        ("experiments/data/fields.py", "decodelab.experiments.cli"),
        ("experiments/data/fields.py", "..runs.folder"),
    ],
)
def test_a_planted_import_is_caught(file, module, tmp_path):
    (planted := tmp_path / file).parent.mkdir(parents=True)
    shutil.copy(ROOT / file, planted)
    with planted.open("a") as source:
        source.write("\n\ndef later():\n    from {} import {}\n".format(*module.rsplit(".", 1)))
    assert wrong_imports(tmp_path) == [f"{file}: {module}"]


def test_every_package_is_a_layer_of_a_readable_size():
    packages = [package for _, package in sources(ROOT)]
    assert set(packages) == {*LAYERS, "conf"}
    crowded = {package for package in packages if packages.count(package) > MOST_FILES}
    assert crowded == {"kernels", "decoding"}  # a file for each kernel, and for each paper
