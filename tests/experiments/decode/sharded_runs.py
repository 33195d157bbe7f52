"""What the ranks of a sharded run execute."""

import atexit
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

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


def command_to_its_exit(folder, arguments, port):
    """With a group of its own, as under torchrun. Returns the status, and whether that group outlasts the exit."""
    dist.barrier()
    dist.destroy_process_group()
    os.environ["MASTER_PORT"] = str(port)
    status = command(folder, arguments)
    atexit._run_exitfuncs()
    return status, dist.is_initialized()


def killing(input_ids, scores):
    """A processor that kills the process in the file `victim`, once some prompt's line has been stored."""
    victim, stored = Path("victim"), Path("out/outputs.jsonl.partial")
    if victim.exists() and stored.exists() and stored.read_text():
        os.kill(int(victim.read_text()), signal.SIGKILL)
        victim.unlink()
    return scores
