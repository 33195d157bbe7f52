"""The files of audio or images that a record names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


def paths_in(cell: Any, key: str, folder: Path) -> tuple[Path, ...]:
    """From a path, a list of paths or nothing. A relative one starts at the data's `folder`."""
    if isinstance(cell, list):
        return tuple(path for one in cell for path in paths_in(one, key, folder))
    if isinstance(cell, Mapping) and isinstance(cell.get("path"), str) and not cell.get("bytes"):
        cell = cell["path"]
    if not isinstance(cell, str | None):
        raise ValueError(f"the field of {key} must hold the path of a local file, not {cell!r:.60}")
    if cell is None or not (name := cell.strip()):
        return ()
    if "://" in name:
        raise ValueError(f"the field of {key} holds the URL {name:.80}, and only local files are read")
    return (folder / Path(name).expanduser(),)
