"""`experiment=speech`: Whisper's beam search beside HF's batched one, on sentences that espeak-ng speaks."""

import dataclasses
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from decodelab import BeamHF, Engine, Request
from decodelab.engine.base import checks
from decodelab.engine.inputs import media_files
from decodelab.engine.models.loading import load_model, load_processor
from decodelab.experiments.config.errors import UsageError, blaming_input
from decodelab.experiments.config.settings import Invocation, ModelSettings
from decodelab.experiments.measuring.report import Cells, publish
from decodelab.experiments.runs import environment
from decodelab.experiments.runs.folder import RunFolder
from decodelab.experiments.runs.identity import without_later_defaults
from decodelab.experiments.runs.timing import time_calls

_MODEL_KEYS = ("name", "revision", "dtype", "device")
SENTENCES = (
    "The river rose through the night, and by morning the lower field was under water.",
    "Please bring two loaves of bread and a jar of honey from the market.",
    "Her train leaves at a quarter past nine.",
    "We painted the kitchen yellow because the room gets so little sun in winter.",
    "The library will be closed on Monday while the roof is repaired.",
    "A small boat drifted past the harbour wall with nobody on board.",
    "If the weather holds, the children can sleep in the garden tonight.",
    "He counted the money twice, wrote the total in a book, and locked the drawer.",
    "Most of the apples fell before they were ripe.",
    "The doctor asked me to come back in three weeks and to walk a little every day.",
    "Turn left at the old church, then follow the road until you see the bridge.",
    "Nobody in the village could remember a colder spring.",
    "The meeting began late, and half of the questions were left for another day.",
    "She keeps her letters in a wooden box under the stairs.",
    "Our neighbour plays the piano every evening, usually with the window open.",
    "The engine made a strange noise on the hill, so we stopped to let it cool.",
    "Add the flour slowly and stir until the mixture is smooth.",
    "From the top of the tower you can see the mountains on one side and the sea on the other.",
    "I lost my keys again this morning.",
    "When the lights went out, the whole street came outside to look at the stars.",
)


@dataclass(frozen=True)
class SpeechSettings:
    clips: int
    num_beams: int
    max_new_tokens: int
    repeats: int

    def __post_init__(self) -> None:
        checks.integer("speech.clips", self.clips, 1, len(SENTENCES))
        for name in ("num_beams", "max_new_tokens", "repeats"):
            checks.integer(f"speech.{name}", getattr(self, name), 1)


@dataclass(frozen=True)
class SpeechRow:
    clips: int
    tokens: int
    seconds: float
    hf_seconds: float
    equal: int  # clips whose tokens are HF's

    def cells(self) -> Cells:
        return {
            "Clips": str(self.clips),
            "Tokens": str(self.tokens),
            "Ours, s": f"{self.seconds:.2f}",
            "HF, s": f"{self.hf_seconds:.2f}",
            "Speed-up": f"{self.hf_seconds / self.seconds:.2f}x",
            "Equal to HF": f"{self.equal} of {self.clips}",
        }


def spoken(text: str, rate: int, most: int) -> np.ndarray:
    """At `most` so many samples at this `rate`."""
    if not shutil.which("espeak-ng"):
        raise ValueError("experiment=speech needs the program espeak-ng, which speaks its clips")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["espeak-ng", "-w", path := Path(folder, "clip.wav"), text], check=True)
        return media_files.audio(path, rate, most)


def run(invocation: Invocation) -> bool:
    """Returns whether every clip got HF's tokens. Both sides start from the samples, and ours from an empty cache."""
    with blaming_input():
        invocation.reads_only(["speech", *(f"model.{key}" for key in _MODEL_KEYS)])
        settings, given = invocation.section("speech", SpeechSettings), invocation.section("model", ModelSettings)
        config = {key: invocation.config[key] for key in ("experiment", "speech", "model")}
        folder = RunFolder(invocation.folder, without_later_defaults(config))
        model = load_model(str(given.name), given.dtype, given.device, given.revision)
        processor = load_processor(model)
        engine, extractor = Engine(model, processor), processor.feature_extractor
        clips = [spoken(text, extractor.sampling_rate, extractor.n_samples) for text in SENTENCES[: settings.clips]]
        folder.start()
    multilingual = getattr(model.generation_config, "is_multilingual", False)
    options: dict[str, Any] = {"max_new_tokens": settings.max_new_tokens, "language": "en" if multilingual else None}
    eos = model.generation_config.eos_token_id

    def ours() -> list[list[int]]:
        results = engine.generate(
            [Request(audio=clip) for clip in clips], BeamHF(settings.num_beams), seed=0, **options
        )
        if error := next((result.error for result in results if result.error), None):
            raise UsageError(f"a clip failed: {error}")
        return [[token for token in result.outputs[0].token_ids if token != eos] for result in results]

    def theirs() -> list[list[int]]:
        features = extractor(clips, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
        rows = model.generate(features.to(model.device, model.dtype), num_beams=settings.num_beams, **options)
        return [[token for token in row if token != eos] for row in rows.tolist()]

    own, hf = time_calls(
        model.device,
        [ours, theirs],
        settings.repeats,
        before_round=lambda: engine.clear_cache(keep_memory=True),
        progress="timing",
    )
    equal = sum(one == other for one, other in zip(own.result, hf.result, strict=True))
    row = SpeechRow(len(clips), sum(map(len, own.result)), own.seconds, hf.seconds, equal)
    folder.write_outputs([stored := dataclasses.asdict(row)])
    metrics = {"experiment": "speech", "config": config, **environment.describe(model.device), "speech": stored}
    publish(folder, metrics, [[row.cells()]])
    return equal == len(clips)
