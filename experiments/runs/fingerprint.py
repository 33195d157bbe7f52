"""Hashes of what decides a run's outputs and is only named in its config: checkpoints, and plug-ins' source."""

import ast
import functools
import hashlib
import inspect
import itertools
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from hydra.utils import get_object
from transformers.utils import cached_file

from decodelab.experiments.config.settings import ModelSettings
from decodelab.experiments.runs.identity import stand_in

# What transformers and peft load. A trainer's checkpoint also holds the optimiser's state, which is far larger.
_MODEL_FILES = (
    "*.safetensors",
    "*model*.bin",
    "*.index.json",
    "*config.json",
    "*token*",
    "*vocab*",
    "merges.txt",
    "*.model",
    "*.spm",
    "chat_template.*",
)
_MODEL_KEYS = ("draft", "amateur", "name_or_model")  # of strategies and scorers; their values may be hub names
_CONFIGS = ("config.json", "adapter_config.json")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def digest_each(values: Iterable[object]) -> str:
    """Holds one value at a time."""
    total = hashlib.sha256()
    for value in values:
        total.update(digest(value).encode())
    return total.hexdigest()


def contents(paths: Iterable[Path]) -> list[str | None]:
    """None for a file that cannot be read, which fails only the prompt that names it."""
    return [_file(path) if os.path.isfile(path) and os.access(path, os.R_OK) else None for path in paths]


def weights(model: ModelSettings) -> list[str | None]:
    adapter = [] if model.adapter is None else [checkpoint(str(model.adapter))]
    folders = [Path(str(name)) for name in (model.name, model.adapter) if name and model.trust_remote_code]
    code = [_file(path) for folder in folders for path in sorted(folder.glob("*.py"))]
    return [checkpoint(str(model.name), model.revision), *adapter, *code]


def checkpoint(name: str, revision: str | None = None) -> str | None:
    """A hash of a model's or adapter's folder, or its commit on the hub. None if there is none, as loading will say."""
    if os.path.isdir(name):
        paths = {path for pattern in _MODEL_FILES for path in Path(name).glob(pattern) if path.is_file()}
        return digest({path.name: _file(path) for path in paths})
    return _commit(name, revision)


@functools.cache
def _commit(name: str, revision: str | None) -> str | None:
    for config in _CONFIGS:
        try:
            return Path(cached_file(name, config, revision=revision)).parent.name  # snapshots/COMMIT/config.json
        except (OSError, ValueError):
            continue
    return None


def plug_ins(config: object) -> list[str]:
    """Hashes of the user's source behind each `_target_` in `config`, and of the files and models that it is given."""
    if isinstance(config, list):
        return [found for value in config for found in plug_ins(value)]
    if not isinstance(config, Mapping):
        return []
    found = plug_ins([config[key] for key in sorted(config, key=str)])
    if "_target_" in config:
        fixed = stand_in(target := get_object(config["_target_"]))
        found += _sources(inspect.getmodule(target)) if fixed is None else fixed
        for key, value in sorted(_strings(config)):
            if os.path.isfile(file := os.path.expanduser(value)):
                found.append(_file(Path(file)))
            elif os.path.isfile(os.path.join(value, _CONFIGS[0])) or (key in _MODEL_KEYS and value != "ngram"):
                found.append(str(checkpoint(value)))
    return found


def _strings(config: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each text among a target's own arguments, with its key."""
    if isinstance(config, str):
        yield key, config
    elif isinstance(config, list):
        for value in config:
            yield from _strings(value, key)
    elif isinstance(config, Mapping) and not (key and "_target_" in config):
        for name, value in config.items():
            yield from _strings(value, str(name))


@functools.cache
def _sources(module: ModuleType | None) -> list[str]:
    """Of a module and, if it is the user's own, of the user's others that it imports, however late.

    They are as they were for the process's first job: an edit during a sweep does not reach the code that runs.
    """
    if module is None or not os.path.isfile(path := getattr(module, "__file__", None) or ""):
        return []
    files = {path: module.__name__}
    waiting = [path] if _is_users(module.__name__, path) else []
    for file in waiting:
        for name in _imports(file, files[file]):
            if (other := _location(name)) not in files and _is_users(name, other):
                files[other] = name
                waiting.append(other)
    return sorted(_file(Path(file)) for file in files)


def _imports(file: str, module: str) -> Iterator[str]:
    """All that could be a module, with the packages above it."""
    package = module.split(".") if Path(file).stem == "__init__" else module.split(".")[:-1]
    for node in ast.walk(ast.parse(Path(file).read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start: list[str] = []
            if isinstance(node, ast.ImportFrom):
                start = package[: len(package) + 1 - node.level] if node.level else []
                start += [node.module] if node.module else []
            for alias in node.names:
                yield from itertools.accumulate(".".join([*start, alias.name]).split("."), "{}.{}".format)


def _location(name: str) -> str:
    """The file of a module, found without running any; empty if there is none."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None) or ""
    folders, spec = sys.path, None
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return ""
        folders = [os.path.join(folder, part) for folder in folders]
    return (spec and spec.origin) or ""


def _is_users(name: str, file: str) -> bool:
    if not file.endswith(".py") or {"site-packages", "dist-packages"} & set(Path(file).parts):
        return False
    return name.partition(".")[0] not in {"decodelab", *sys.stdlib_module_names}


def _file(path: Path) -> str:
    status = path.stat()
    return _content(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.cache
def _content(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
