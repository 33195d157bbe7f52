import sys
from pathlib import Path

import pytest

from decodelab.experiments.runs import fingerprint

PLUG_IN = """
from .near import A

def rule(files):
    import far.away
    from late import B
"""
USED = ["mine/near.py", "mine/__init__.py", "late.py", "far/away.py", "words.txt", "home/phrases.txt"]


@pytest.mark.parametrize("edited", USED)
def test_an_edit_of_anything_that_a_plug_in_imports_or_names_is_seen(edited, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in (*USED, "unused.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("A = B = 1\n")
    Path("mine/plug.py").write_text(PLUG_IN)

    def in_a_new_process():
        found = fingerprint.plug_ins({"_target_": "mine.plug.rule", "files": ["words.txt", "~/phrases.txt"]})
        for name in ("mine", "mine.plug", "mine.near"):
            del sys.modules[name]
        return found

    before = in_a_new_process()
    Path("unused.py").write_text("A = B = 22\n")
    assert in_a_new_process() == before
    Path(edited).write_text("A = B = 22\n")
    assert in_a_new_process() != before
