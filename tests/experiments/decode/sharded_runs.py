"""What the ranks of a sharded run execute."""

import os
import signal
import sys
from pathlib import Path

from decodelab.experiments import cli


def command(folder, arguments):
    """Each rank works in a folder of its own, which shows who has written. Returns the status."""
    (own := Path(folder, os.environ["RANK"])).mkdir(exist_ok=True)
    os.chdir(own)
    sys.argv = ["run.py", *arguments]
    try:
        cli.main()
    except SystemExit as stop:
        return stop.code


def killing(input_ids, scores):
    """A processor that kills the process in the file `victim`, once some prompt's line has been stored."""
    victim, stored = Path("victim"), Path("out/outputs.jsonl.partial")
    if victim.exists() and stored.exists() and stored.read_text():
        os.kill(int(victim.read_text()), signal.SIGKILL)
        victim.unlink()
    return scores
