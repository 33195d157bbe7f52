"""A GPU for each process that runs a multirun's jobs, under the launcher `gpus`."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from filelock import FileLock, Timeout

_VARIABLE = "CUDA_VISIBLE_DEVICES"


def visible() -> list[str]:
    """As that variable names them."""
    if (declared := os.environ.get(_VARIABLE)) is None:
        return [str(index) for index in range(torch.cuda.device_count())]
    return list(dict.fromkeys(name for name in map(str.strip, declared.split(",")) if name not in ("", "-1")))


def take(devices: Sequence[str], locks: Path) -> None:
    """Let this process see only one of the `devices`. It keeps that, and so its loaded model, until it ends."""
    if len(devices) > 1:  # with one, the jobs run in the launching process
        os.environ[_VARIABLE] = _held(tuple(devices), locks)[0]


@functools.cache
def _held(devices: tuple[str, ...], locks: Path) -> tuple[str, FileLock]:
    if torch.cuda.is_initialized():
        raise ValueError("CUDA was started before this job got its GPU; a module of yours must not use it on import")
    for index, device in enumerate(devices):
        try:
            (lock := FileLock(locks / f"gpu-{index}.lock", thread_local=False)).acquire(timeout=0)
        except Timeout:
            continue
        return device, lock
    raise ValueError(f"all {len(devices)} GPUs are taken; leave hydra.launcher.n_jobs at no more than that")
