"""Reading the pictures and the sound that a caller gives. A string names a local file, and nothing is downloaded."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from decodelab.engine.base.errors import BadPrompt

_LOUDEST = 100  # full scale is 1, which decoding or mixing may exceed a little


def image(given: Any) -> Any:
    """From a path, a PIL image, an array or a tensor: what a model's processor takes."""
    if isinstance(given, np.ndarray | Tensor):
        return given
    pillow = _library("PIL.Image", "vision")
    if isinstance(given, pillow.Image):
        return given
    if not isinstance(given, str | os.PathLike):
        raise BadPrompt(f"an image must be a path, a PIL image or an array, not {given!r:.60}")
    upright = _library("PIL.ImageOps", "vision").exif_transpose
    with _reading("image", given), pillow.open(_local("image", given)) as opened:
        if opened.format != "MPO" and getattr(opened, "n_frames", 1) > 1:  # a camera's picture, with previews
            raise BadPrompt(f"the image {given} has {opened.n_frames} frames, and video is not supported")
        if opened.mode.startswith(("I", "F")):  # Pillow would clip its values, and only the user knows their range
            raise BadPrompt(f"the image {given} has more than 8 bits for each pixel; scale it, and save it with 8")
        picture = upright(opened).convert("RGBA")
        return pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture).convert("RGB")


def audio(given: Any, rate: int, most: int) -> np.ndarray:
    """At `most` so many samples of one channel at this `rate`.

    `given` is a path, samples at that rate, a pair of samples and their rate, or a mapping as in HF's data sets.
    """
    own_rate = rate
    if isinstance(given, Mapping) and given.get("array") is not None:
        given = given["array"], given.get("sampling_rate")
    elif isinstance(given, Mapping):
        given = given.get("bytes") or given.get("path")
    if isinstance(given, str | os.PathLike | bytes):
        given = _audio_file(given, most / rate)
    if isinstance(given, tuple | list) and len(given) == 2 and not isinstance(given[0], float):
        given, own_rate = given
    if not isinstance(own_rate, int | np.integer) or own_rate < 1:
        raise BadPrompt(f"the audio's sampling rate must be a positive integer, not {own_rate!r:.60}")
    if isinstance(given, Tensor):
        given = (given.float() if given.is_floating_point() else given).numpy(force=True)
    with _reading("audio", "samples"):
        samples = np.asarray(given if isinstance(given, np.ndarray | list) else None)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        found = f"{samples.dtype} of the shape {list(samples.shape)}" if samples.ndim else f"{given!r:.60}"
        raise BadPrompt(f"audio must be a path, or floating-point samples of one channel, not {found}")
    if not len(samples) or not np.isfinite(samples).all():
        raise BadPrompt("the audio is empty, or holds NaN or infinity")
    if (peak := np.abs(samples).max()) > _LOUDEST:
        raise BadPrompt(f"the audio's samples reach {peak:g}; scale them to lie between -1 and 1")
    _check_length(len(samples) / own_rate, most / rate)
    samples = samples.astype(np.float32)
    return samples if own_rate == rate else _library("soxr", "audio").resample(samples, own_rate, rate)[:most]


def _audio_file(given: str | os.PathLike[str] | bytes, most_seconds: float) -> tuple[np.ndarray, int]:
    """The mean of its channels, and their rate."""
    soundfile = _library("soundfile", "audio")
    name = "given as bytes" if isinstance(given, bytes) else given
    source = io.BytesIO(given) if isinstance(given, bytes) else _local("audio", given)
    with _reading("audio", name), soundfile.SoundFile(source) as file:
        _check_length(file.frames / file.samplerate, most_seconds)
        return file.read(dtype="float32", always_2d=True).mean(1), file.samplerate


def _check_length(seconds: float, most: float) -> None:
    if seconds > most:
        raise BadPrompt(
            f"the audio lasts {seconds:.2f} seconds, and long-form audio is not supported; "
            f"cut it into pieces of at most {most:g} seconds"
        )


def _local(what: str, given: str | os.PathLike[str]) -> Path:
    if "://" in str(given) or str(given).startswith("data:"):
        raise BadPrompt(f"the {what} {given!s:.80} is a URL, and only local files are read")
    if not os.path.isfile(path := Path(given).expanduser()):
        raise BadPrompt(f"cannot read the {what} {given!s:.200}: there is no such file")
    return path


@contextmanager
def _reading(what: str, name: object) -> Iterator[None]:
    """A damaged file raises whatever its parser likes."""
    try:
        yield
    except BadPrompt:
        raise
    except Exception as error:
        raise BadPrompt(f"cannot read the {what} {name}: {error}") from error


def _library(name: str, extra: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f"this needs {name}: install decodelab with the extra [{extra}]") from error
