"""`experiment=speculation`: where drafting pays, by category of prompt, beside plain greedy decoding and HF."""

import copy
import dataclasses
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from decodelab import Engine, Greedy, NgramDrafter, Speculative, Strategy
from decodelab.engine.base import checks
from decodelab.engine.core.resolve_options import Resolver
from decodelab.engine.inputs.options import Options
from decodelab.engine.inputs.prompts import encode
from decodelab.engine.models.loading import load_model
from decodelab.experiments.config.errors import UsageError, blaming_input
from decodelab.experiments.config.settings import DataSettings, Invocation, ModelSettings
from decodelab.experiments.data import chat
from decodelab.experiments.data.examples import Example, read_examples
from decodelab.experiments.hf.reference import HF
from decodelab.experiments.measuring.report import Cells, publish
from decodelab.experiments.runs import environment
from decodelab.experiments.runs.folder import RunFolder
from decodelab.experiments.runs.identity import without_later_defaults
from decodelab.experiments.runs.timing import time_calls

# Spec-Bench reports MT-Bench's eight kinds of question as one category.
_CONVERSATION = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
_MODEL_KEYS = ("name", "revision", "dtype", "device", "chat_template", "trust_remote_code")


class Decoded(NamedTuple):
    tokens: list[int]
    passes: int | None = None  # the target's, on our side


Decode = Callable[[list[int]], Decoded]


@dataclass(frozen=True)
class CategoryRow:
    category: str
    ids: list[str]
    prompt_tokens: int
    tokens: int
    seconds: dict[str, float]  # by method
    passes: dict[str, int]  # by method of ours
    equal: bool  # whether every call gave the same tokens

    def cells(self) -> Cells:
        greedy = self.seconds["greedy"]
        cells = {
            "Category": self.category,
            "Tokens in / out": f"{self.prompt_tokens} / {self.tokens}",
            "Greedy, s": f"{greedy:.1f}",
        }
        for label, ours, theirs in ("Draft", "draft", "hf_draft"), ("N-gram", "ngram", "hf_ngram"):
            cells[f"{label}: tokens a pass"] = f"{self.tokens / self.passes[ours]:.2f}"
            cells[f"{label}, s (ours / HF)"] = f"{self.seconds[ours]:.1f} / {self.seconds[theirs]:.1f}"
            cells[f"{label} over greedy"] = f"{greedy / self.seconds[ours]:.2f}x"
        return cells | {"Outputs": "equal" if self.equal else "DIFFERENT"}


@dataclass(frozen=True)
class SpeculationSettings:
    files: Sequence[str] | None
    per_category: int
    max_new_tokens: int
    repeats: int
    draft: str
    num_draft_tokens: int
    num_ngram_tokens: int

    def __post_init__(self) -> None:
        if not isinstance(self.files, list | None):
            raise TypeError(f"speculation.files must be a list, as in [one.jsonl,two.jsonl], not {self.files!r}")
        for name in ("per_category", "max_new_tokens", "repeats", "num_draft_tokens", "num_ngram_tokens"):
            checks.integer(f"speculation.{name}", getattr(self, name), 1)

    def sample(self) -> dict[str, list[Example]]:
        """Evenly spaced prompts of each category. A file whose records name none is a category itself."""
        found = defaultdict(list)
        for path in self.files or [None]:  # type: ignore[list-item]
            for example in read_examples(DataSettings(path, None, None)):
                category = str(example.record.get("category") or Path(path or "examples").name.partition(".")[0])
                found["conversation" if category in _CONVERSATION else category].append(example)
        return {category: self._evenly_spaced(examples) for category, examples in found.items()}

    def _evenly_spaced(self, examples: list[Example]) -> list[Example]:
        stride = max(1, len(examples) // self.per_category)
        return examples[::stride][: self.per_category]


def run(invocation: Invocation) -> bool:
    """Returns whether every method gave the same tokens."""
    with blaming_input():
        invocation.reads_only(["speculation", *(f"model.{key}" for key in _MODEL_KEYS)])
        settings = invocation.section("speculation", SpeculationSettings)
        given = invocation.section("model", ModelSettings)
        sample = settings.sample()
        config = {key: invocation.config[key] for key in ("experiment", "speculation", "model")}
        folder = RunFolder(invocation.folder, without_later_defaults(config))
        engine = Engine.from_pretrained(
            str(given.name),
            dtype=given.dtype,
            device=given.device,
            revision=given.revision,
            trust_remote_code=given.trust_remote_code,
            reuse=False,
        )
        dtype, device = engine.model.dtype, engine.model.device
        config["model"] = config["model"] | {"dtype": str(dtype).removeprefix("torch.")}
        draft = load_model(str(settings.draft), dtype, device, None, trust_remote_code=given.trust_remote_code)
        methods = _methods(engine, draft, settings)
        chats = not chat.why_no_template(given, engine.tokenizer, {})
        chat.stop_clock(engine.tokenizer)
        options = Options(**chat.dated({}, datetime.now()))
        prompts = {
            name: [encode(engine.tokenizer, one.model_input(chats), options) for one in own]
            for name, own in sample.items()
        }
        for method in methods.values():  # to warm up, and to refuse a draft that does not fit
            method(next(iter(prompts.values()))[0])
        folder.start()

    rows = []
    for category, own in prompts.items():
        ids = [one.id for one in sample[category]]
        row = _measure_category(category, ids, own, methods, device, settings.repeats)
        rows.append(row)
        folder.add(dataclasses.asdict(row))
        print(" | ".join(row.cells().values()), file=sys.stderr, flush=True)
    stored = [dataclasses.asdict(row) for row in rows]
    folder.write_outputs(stored)
    metrics = {"experiment": "speculation", "config": config, **environment.describe(device), "categories": stored}
    publish(folder, metrics, [[row.cells() for row in rows]])
    return all(row.equal for row in rows)


def _methods(engine: Engine, draft: Any, settings: SpeculationSettings) -> dict[str, Decode]:
    options = Resolver(engine.model, engine.tokenizer)({"max_new_tokens": settings.max_new_tokens})
    hf = HF(engine.model, Greedy(), options)
    assistant = copy.copy(draft)
    assistant.generation_config = GenerationConfig(
        num_assistant_tokens=settings.num_draft_tokens,
        num_assistant_tokens_schedule="constant",
        assistant_confidence_threshold=0.0,
    )

    def ours(strategy: Strategy, prompt: list[int]) -> Decoded:
        (result,) = engine.generate([prompt], strategy, max_new_tokens=settings.max_new_tokens)
        if result.error:
            raise UsageError(f"a prompt failed: {result.error}")
        return Decoded(result.outputs[0].token_ids, result.stats.steps)

    def theirs(prompt: list[int], **more: Any) -> Decoded:
        (outputs,) = hf.generate([prompt], **more)
        return Decoded(list(outputs[0].tokens))

    lookup: dict[str, Any] = {
        "prompt_lookup_num_tokens": settings.num_ngram_tokens,
        "max_matching_ngram_size": NgramDrafter.max_size,
    }
    return {
        "greedy": partial(ours, Greedy()),
        "ngram": partial(ours, Speculative("ngram", settings.num_ngram_tokens, adaptive=True)),
        "hf_ngram": partial(theirs, **lookup),
        "draft": partial(ours, Speculative(draft, settings.num_draft_tokens)),
        "hf_draft": partial(theirs, assistant_model=assistant),
    }


def _measure_category(
    category: str,
    ids: list[str],
    prompts: Sequence[list[int]],
    methods: Mapping[str, Decode],
    device: torch.device,
    repeats: int,
) -> CategoryRow:
    """One prompt at a time, as HF's assisted generation needs. The methods are warm already."""
    seconds, passes = dict.fromkeys(methods, 0.0), defaultdict[str, int](int)
    tokens, equal = 0, True
    for prompt in prompts:
        calls = [partial(method, prompt) for method in methods.values()]
        timings = dict(zip(methods, time_calls(device, calls, repeats, warm_up=False), strict=True))
        expected = timings["greedy"].results[0].tokens
        tokens += len(expected)
        for name, timing in timings.items():
            seconds[name] += timing.seconds
            equal &= all(decoded.tokens == expected for decoded in timing.results)
            if (count := timing.results[0].passes) is not None:
                passes[name] += count
    return CategoryRow(category, ids, sum(map(len, prompts)), tokens, seconds, dict(passes), equal)
