"""What a result was measured with."""

import json
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil
import torch

import decodelab
from decodelab.experiments.runs.formats import Hardware, Provenance


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "decodelab": decodelab.__version__}
    for package in ("torch", "transformers", "triton", "hydra-core"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def describe(device: torch.device) -> Provenance:
    hardware: Hardware = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU",
        "cpu_threads": torch.get_num_threads(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "system": platform.system(),
    }
    return {"versions": versions(), "commit": _commit(), "hardware": hardware}


def _commit() -> str | None:
    """Of the checkout that runs, marked if it has changes, or of the git URL that was installed."""
    root = Path(decodelab.__file__).parents[1]
    with suppress(OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        if (root / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout.strip()
        origin = json.loads(metadata.distribution("decodelab").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None
