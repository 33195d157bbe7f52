"""Blocks as a safetensors file. docs/reference/block-exports.md describes the format."""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from decodelab.engine.base.errors import BadExport, CacheError
from decodelab.engine.kv.block_hash import Prefix
from decodelab.engine.kv.block_table import SequenceBlocks
from decodelab.engine.kv.pool import KVCache
from decodelab.kernels.checksum import checksum

FORMAT = "decodelab blocks"
KEYS_ONLY, WITH_STATES = "1", "2"  # the versions; a model without recurrent layers still writes the first
Settings = Mapping[str, Sequence[float]]


class Part(NamedTuple):
    """What an export holds of one pool."""

    start: int  # the first token's place
    entries: Tensor  # [layers, 2, tokens, kv heads, dim]
    index_keys: Tensor  # [layers, tokens, index dim]

    @property
    def stop(self) -> int:
        """The place after the last token."""
        return self.start + self.entries.shape[2]


class Export(NamedTuple):
    prefix: Prefix
    parts: list[Part]  # for each pool of keys
    checkpoints: dict[int, list[Tensor]]  # by their positions, a state for each call of a recurrent layer


def save(sequence: SequenceBlocks, spans: Sequence[range], settings: Settings, path: str | os.PathLike[str]) -> None:
    """Write the blocks that have hashes, of each pool's span, and the checkpoints at their ends, to `path`."""
    prefix = sequence.prefix
    size = sequence.cache.block_size
    if prefix.fingerprint is None:
        raise CacheError("a model with hooks or custom modules has no fingerprint, so its blocks cannot be exported")
    tensors = {}
    token_count = 0  # of the decoder's tokens, up to the last that is exported
    for index, (table, span) in enumerate(zip(sequence.block_tables, spans, strict=True)):
        pool = table.pool
        hashed = len(table.hashes)
        start = min(span.start, hashed) * size
        stop = min(min(span.stop, hashed) * size, table.length)
        place = np.arange(start, stop)
        blocks = table.prompt[place // size]
        slots = torch.from_numpy(blocks * size + place % size).to(pool.entries.device)
        tensors[f"{index}.start"] = torch.tensor([start if len(place) else 0], device="cpu")
        tensors[f"{index}.entries"] = pool.entries[:, :, slots].contiguous().cpu()
        tensors[f"{index}.index_keys"] = pool.index_keys[:, slots].contiguous().cpu()
        if len(place) and not pool.is_source:
            token_count = max(token_count, stop)
    if states := sequence.states:
        blocks_kept = spans[0] if spans else range(len(prefix.hashes))
        ends = [(block + 1) * size for block in blocks_kept if block < len(prefix.hashes)]
        positions = [position for position in ends if position in states.held]
        tensors["states.positions"] = torch.tensor(positions, dtype=torch.int64, device="cpu")
        for index, state in enumerate(states.pool.states):
            tensors[f"states.{index}"] = state[[states.held[position] for position in positions]].cpu()
        token_count = max([token_count, *positions])
    if prefix.encoded or prefix.plain_until(0) < token_count:
        raise CacheError("an export holds only token ids, and these blocks depend on embeddings, audio or images")
    tensors["tokens"] = torch.from_numpy(prefix.tokens[:token_count].copy())
    tensors["source"] = torch.from_numpy(prefix.source.copy())
    header = {"format": FORMAT, "version": WITH_STATES if states else KEYS_ONLY}
    header |= {"fingerprint": prefix.fingerprint.hex(), "block_size": str(size)}
    if not (parent := Path(path).parent).is_dir():
        raise FileNotFoundError(f"cannot export to {os.fspath(path)}: there is no folder {parent}")
    with tempfile.TemporaryDirectory(dir=parent) as folder:  # a reader never sees half a file
        whole = Path(folder) / "blocks"
        whole.touch()
        mode = whole.stat().st_mode  # safetensors would make it private
        save_file(tensors, whole, {**header, "settings": json.dumps(settings), "checksum": _digest(tensors)})
        whole.chmod(mode)
        whole.replace(path)


def read(path: str | os.PathLike[str], cache: KVCache, fingerprint: bytes, settings: Settings) -> Export:
    """Everything is checked here, before any block is touched."""

    def refused(reason: str) -> BadExport:
        return BadExport(f"cannot import {os.fspath(path)}: {reason}")

    Path(path).open("rb").close()  # a missing file gets Python's own error
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT:
                raise refused("it is a safetensors file, but not an export of blocks")
            if (version := header.get("version")) not in (KEYS_ONLY, WITH_STATES):
                known = f"{KEYS_ONLY} and {WITH_STATES}"
                raise refused(f"it has the format version {version}, and this release reads {known}")
            if header.get("fingerprint") != fingerprint.hex():
                raise refused("it comes from another model: the config, weights, dtype or adapter differ")
            if edited := _first_difference(json.loads(header.get("settings", "{}")), settings):
                raise refused(f"it comes from a model with another value of {edited}")
            if header.get("block_size") != str(cache.block_size):
                raise refused(f"it has block_size={header.get('block_size')}, and this engine {cache.block_size}")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, json.JSONDecodeError) as error:
        raise refused(f"it is truncated, or no safetensors file ({error})") from error
    if not tensors or header.get("checksum") != _digest(tensors):
        raise refused("it is damaged: its checksum does not match")
    prefix = Prefix(tensors["source"].numpy(), tensors["tokens"].numpy(), cache.block_size, fingerprint)
    parts = [
        Part(int(tensors[f"{index}.start"]), tensors[f"{index}.entries"], tensors[f"{index}.index_keys"])
        for index in range(len(cache.key_pools))
    ]
    if cache.states is None:
        return Export(prefix, parts, {})
    states = [tensors[f"states.{index}"] for index in range(len(cache.states.states))]
    positions = enumerate(tensors["states.positions"].tolist())
    return Export(prefix, parts, {position: [state[line] for state in states] for line, position in positions})


def _first_difference(theirs: Settings, ours: Settings) -> str | None:
    """Another release of transformers may have other attributes, so only those that both have count."""
    for name in sorted(theirs.keys() & ours.keys()):
        if len(theirs[name]) != len(ours[name]) or not np.allclose(theirs[name], ours[name], rtol=1e-5, atol=0):
            return name
    return None


def _digest(tensors: Mapping[str, Tensor]) -> str:
    names = sorted(tensors)
    described = repr([(name, list(tensors[name].shape), str(tensors[name].dtype)) for name in names]).encode()
    return hashlib.sha256(described + checksum([tensors[name] for name in names]).numpy().tobytes()).hexdigest()
