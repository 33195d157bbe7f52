"""Running the command line, and looking into the folders that it wrote."""

import itertools
import json
import sys
from pathlib import Path

import pytest

from decodelab.experiments import cli
from decodelab.experiments.runs.folder import RunFolder


def exit_status(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["run.py", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
    return stop.value.code


def kill_after(monkeypatch, lines):
    add, count = RunFolder.add, itertools.count(1)

    def add_and_die(self, line):
        add(self, line)
        if next(count) == lines:
            raise KeyboardInterrupt

    monkeypatch.setattr(RunFolder, "add", add_and_die)


def outputs(name="out/outputs.jsonl"):
    return [json.loads(line) for line in Path(name).read_text(encoding="utf-8").splitlines()]


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in sorted(Path(folder).rglob("*")) if path.is_file()
    }


def assert_same_lines(folder, other):
    """Every field is equal. Scores depend on the batch in their last bits, and agree as they must with HF's."""

    def read(folder, parse_float):
        text = Path(folder, "outputs.jsonl").read_text(encoding="utf-8")
        return [json.loads(line, parse_float=parse_float) for line in text.splitlines()]

    assert read(folder, float) == read(other, lambda number: pytest.approx(float(number), rel=1e-4, abs=1e-4))
