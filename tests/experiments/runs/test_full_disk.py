"""Whichever write finds the disk full, the run says so, loses nothing, and resumes."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

from decodelab.experiments.scoring import comparison
from tests.experiments.commands import assert_same_lines

RUN = "decoding=greedy", "generation.max_new_tokens=2", "data.limit=2", "parity.limit=0"
HALVES = "-m", "shard.count=2", "shard.index=0,1"


class Disk:
    """Takes so many writes under `out`. The next one leaves half of its text, and later ones leave nothing."""

    def __init__(self, monkeypatch, writes, code):
        self.left, self.code, opened = writes, code, Path.open

        def open_here(path, mode="r", *arguments, **more):
            file = opened(path, mode, *arguments, **more)
            if mode[0] in "wa" and "out" in path.parts:
                write = file.write
                file.write = lambda text: self.write(write, text)
                file.writelines = lambda pieces: file.write("".join(pieces))
            return file

        monkeypatch.setattr(Path, "open", open_here)

    def write(self, write, text):
        self.left -= 1
        if self.left >= 0:
            return write(text)
        write(text[: len(text) // 2 if self.left == -1 else 0])
        raise OSError(self.code, os.strerror(self.code))


def whole_lines():
    files = Path("out").rglob("outputs.jsonl*")
    return {line for path in files for line in path.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")}


@pytest.mark.parametrize(
    ("code", "keys", "result"),
    [
        (errno.ENOSPC, (), "out"),
        pytest.param(errno.EDQUOT, HALVES, "out/merged/0", marks=pytest.mark.extended),
    ],
)
def test_a_disk_that_fills_at_any_write(command, monkeypatch, code, keys, result):
    monkeypatch.setattr(comparison, "report", lambda folder, jobs: [])  # its plots take longer than all the rest
    command(*RUN, "output_dir=whole")
    for writes in itertools.count():
        with monkeypatch.context() as patch:
            disk = Disk(patch, writes, code)
            status, printed = command(*keys, *RUN)
        if disk.left >= 0:
            break
        assert (status, "Traceback" in printed, list(Path("out").rglob("*.tmp"))) == (1, False, [])
        assert os.strerror(code) in printed
        assert f"the same command with output_dir={Path('out').resolve()} resumes" in printed
        kept = whole_lines()
        assert command(*keys, *RUN)[0] == 0
        assert kept <= whole_lines()
        assert_same_lines(result, "whole")
        shutil.rmtree("out")
    assert (status, writes >= 9) == (0, True)


def test_a_disk_too_full_for_the_folder_itself(command, monkeypatch):
    def full(path, *_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    monkeypatch.setattr(Path, "mkdir", full)
    status, printed = command(*RUN)
    assert (status, "No space left on device" in printed, "Traceback" in printed) == (1, True, False)
