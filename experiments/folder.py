"""A run's folder. docs/running.md describes the format."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

FORMAT_VERSION = 1

_OUTPUTS, _METRICS, _REPORT = "outputs.jsonl", "metrics.json", "report.html"
_PARTIAL, _STARTED = "outputs.jsonl.partial", "started.json"


def read_metrics(path: Path) -> dict[str, Any]:
    """`metrics.json` of any release up to this one."""
    try:
        metrics = json.loads(path.read_text(encoding="utf-8"))
        version = metrics["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} was not written by decodelab") from error
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}, and this decodelab reads format {FORMAT_VERSION}; upgrade it")
    return metrics


class RunFolder:
    """`identity` is all that decides the outputs. A folder is reused only by a run with the same one."""

    def __init__(self, path: Path, identity: object) -> None:
        self.path = path
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        self._header = {"format_version": FORMAT_VERSION, "fingerprint": digest}
        marks = [read_metrics(path / name) for name in (_STARTED, _METRICS) if (path / name).exists()]
        taken = any((path / name).exists() for name in (_OUTPUTS, _PARTIAL, _REPORT))
        if any(mark.get("fingerprint") != digest for mark in marks) or (taken and not marks):
            raise FileExistsError(
                f"{path} holds the files of a different run; choose another output_dir, or delete them"
            )

    def add(self, line: Mapping[str, Any]) -> None:
        """Keep one finished prompt, in case the run dies."""
        with (self.path / _PARTIAL).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def start(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._replace(_STARTED, [json.dumps(self._header)])
        (self.path / _PARTIAL).unlink(missing_ok=True)

    def write_outputs(self, lines: Iterable[Mapping[str, Any]]) -> None:
        self._replace(_OUTPUTS, (json.dumps(line) + "\n" for line in lines))
        (self.path / _PARTIAL).unlink(missing_ok=True)

    def finish(self, metrics: Mapping[str, Any], template: str, **page: Any) -> None:
        self._replace(_METRICS, [json.dumps({**self._header, **metrics}, indent=2, default=str), "\n"])
        pages = Environment(loader=PackageLoader("decodelab.experiments"), autoescape=True, undefined=StrictUndefined)
        self._replace(_REPORT, pages.get_template(template).generate(metrics=metrics, **page))
        (self.path / _STARTED).unlink()

    def _replace(self, name: str, pieces: Iterable[str]) -> None:
        """A reader sees the old file or the whole new one."""
        draft = self.path / f".{name}.tmp"
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(pieces)
        draft.replace(self.path / name)
