"""`experiment=speculation`: where drafting pays, by category of prompt, beside plain greedy decoding and HF."""

import copy
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from decodelab import Engine, Greedy, NgramDrafter, Speculative, Strategy
from decodelab.engine.base import checks
from decodelab.engine.core.resolve_options import Resolver
from decodelab.engine.inputs.options import Options
from decodelab.engine.inputs.prompts import encode
from decodelab.engine.models.loading import load_model
from decodelab.experiments.bench.command import publish
from decodelab.experiments.config.errors import UsageError, blaming_input
from decodelab.experiments.config.settings import DataSettings, Invocation, ModelSettings
from decodelab.experiments.data import chat
from decodelab.experiments.data.examples import Example, read_examples
from decodelab.experiments.hf.reference import HF
from decodelab.experiments.runs import environment
from decodelab.experiments.runs.folder import RunFolder
from decodelab.experiments.runs.identity import without_later_defaults
from decodelab.experiments.runs.timing import timed

# Spec-Bench reports MT-Bench's eight kinds of question as one category.
_CONVERSATION = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
_MODEL_KEYS = ("name", "revision", "dtype", "device", "chat_template", "trust_remote_code")

Decode = Callable[[list[int]], tuple[list[int], int | None]]
"""From a prompt to its tokens and, on our side, the target's passes."""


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
        return {name: own[:: max(1, len(own) // self.per_category)][: self.per_category] for name, own in found.items()}


def run(invocation: Invocation) -> bool:
    """Returns whether every method gave the same tokens."""
    with blaming_input():
        invocation.reads_only(["speculation", *(f"model.{key}" for key in _MODEL_KEYS)])
        settings, given = (
            invocation.section("speculation", SpeculationSettings),
            invocation.section("model", ModelSettings),
        )
        sample, config = (
            settings.sample(),
            {key: invocation.config[key] for key in ("experiment", "speculation", "model")},
        )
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
        methods, chats = _methods(engine, draft, settings), not chat.why_no_template(given, engine.tokenizer, {})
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
        rows.append({"category": category, "ids": ids, **_race(engine, methods, own, settings.repeats)})
        folder.add(rows[-1])
        print(" | ".join(_cells(rows[-1]).values()), file=sys.stderr, flush=True)
    folder.write_outputs(rows)
    metrics = {
        "experiment": "speculation",
        "config": config,
        **environment.describe(engine.model.device),
        "categories": rows,
    }
    publish(folder, metrics, [list(map(_cells, rows))])
    return all(row["equal"] for row in rows)


def _methods(engine: Engine, draft: Any, settings: SpeculationSettings) -> dict[str, Decode]:
    options = Resolver(engine.model, engine.tokenizer)({"max_new_tokens": settings.max_new_tokens})
    hf = HF(engine.model, Greedy(), options)
    assistant = copy.copy(draft)
    assistant.generation_config = GenerationConfig(
        num_assistant_tokens=settings.num_draft_tokens,
        num_assistant_tokens_schedule="constant",
        assistant_confidence_threshold=0.0,
    )

    def ours(strategy: Strategy, prompt: list[int]) -> tuple[list[int], int]:
        (result,) = engine.generate([prompt], strategy, max_new_tokens=settings.max_new_tokens)
        if result.error:
            raise UsageError(f"a prompt failed: {result.error}")
        return result.outputs[0].token_ids, result.stats.steps

    def theirs(prompt: list[int], **more: Any) -> tuple[list[int], None]:
        return list(hf.generate([prompt], **more)[0][0].tokens), None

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


def _race(engine: Engine, methods: Mapping[str, Decode], prompts: Sequence[list[int]], repeats: int) -> dict[str, Any]:
    """One prompt at a time, as HF's assisted generation needs. The methods take turns, so a drift hits all alike."""
    seconds, passes, tokens, equal = defaultdict[str, float](float), defaultdict[str, int](int), 0, True
    for prompt in prompts:
        turns = [
            {name: timed(engine.model.device, partial(method, prompt)) for name, method in methods.items()}
            for _ in range(repeats)
        ]
        for name, (_, (_, steps)) in turns[0].items():
            seconds[name] += statistics.median(turn[name][0] for turn in turns)
            if steps is not None:
                passes[name] += steps
        outputs = [output for turn in turns for _, (output, _) in turn.values()]
        tokens, equal = tokens + len(outputs[0]), equal and all(output == outputs[0] for output in outputs)
    return {
        "prompt_tokens": sum(map(len, prompts)),
        "tokens": tokens,
        "seconds": seconds,
        "passes": passes,
        "equal": equal,
    }


def _cells(row: Mapping[str, Any]) -> dict[str, str]:
    seconds = row["seconds"]
    cells = {"Category": row["category"], "Tokens in / out": f"{row['prompt_tokens']} / {row['tokens']}"}
    cells["Greedy, s"] = f"{seconds['greedy']:.1f}"
    for name, label in ("draft", "Draft"), ("ngram", "N-gram"):
        cells[f"{label}: tokens a pass"] = f"{row['tokens'] / row['passes'][name]:.2f}"
        cells[f"{label}, s (ours / HF)"] = f"{seconds[name]:.1f} / {seconds[f'hf_{name}']:.1f}"
        cells[f"{label} over greedy"] = f"{seconds['greedy'] / seconds[name]:.2f}x"
    return cells | {"Outputs": "equal" if row["equal"] else "DIFFERENT"}
