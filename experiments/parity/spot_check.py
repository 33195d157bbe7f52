"""A decoding run's first prompts against HF: their outputs, and the time that they take."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from decodelab import Engine, Output, Request, Result
from decodelab.engine.inputs.options import Options
from decodelab.engine.text.detokenizer import Detokenizer
from decodelab.experiments.hf.reference import eager_attention
from decodelab.experiments.parity.verdicts import VERDICTS, Check, Parity
from decodelab.experiments.runs import attempts
from decodelab.experiments.runs.formats import Attempt
from decodelab.experiments.runs.timing import timed

TIMED_PROMPTS = 16  # one batch for HF
_CHECKED = ("id", "index", "token_ids", "text", "score", "logprob", "token_logprobs", "finish_reason")


def as_stored(result: Result, line: Mapping[str, Any]) -> Result:
    """What is checked is what the folder holds. `result` is the line's prompt decoded now, and lends it its trace."""
    if not line["outputs"]:
        return result
    outputs = [Output(**{name: output[name] for name in _CHECKED}) for output in line["outputs"]]
    same = [output.token_ids for output in outputs] == [output.token_ids for output in result.outputs]
    if not same:
        print(f"note: prompt {result.id} now gives other tokens; the saved ones are kept, and checked", file=sys.stderr)
    return dataclasses.replace(result, outputs=outputs, error=None, trace=result.trace if same else None)


def excused(found: Check, maker: Attempt) -> Check:
    """Another release may have had other prompt tokens, EOS ids or bans, so its line is no fault of this one."""
    if found.verdict == "fault" and (others := attempts.other_releases([maker])):
        return dataclasses.replace(found, verdict="different", reason=f"{others[0]} made this line; {found.reason}")
    return found


def check(engine: Engine, results: Sequence[Result], parities: Sequence[Parity]) -> list[Check]:
    """Each result has the `Parity` of its own options."""
    with eager_attention(engine.model):
        pairs = tqdm(list(zip(parities, results, strict=True)), desc="checking against HF", unit="prompt")
        return [parity.check(result) for parity, result in pairs]


def _text(engine: Engine, result: Result, options: Options, tokens: Sequence[int]) -> str:
    """What HF's tokens add to the prompt, as our outputs' texts do."""
    prompt = [] if engine.model.config.is_encoder_decoder else result.prompt_ids
    return Detokenizer(engine.tokenizer, options.skip_special_tokens).after(prompt).rest(tokens)


def describe(
    engine: Engine, results: Sequence[Result], found: Sequence[Check], parities: Sequence[Parity]
) -> dict[str, Any]:
    """The entry `parity` of the metrics."""
    return {
        "reference": repr(parities[0].reference),
        "same_algorithm": all(parity.exact for parity in parities),
        "beyond_hf": list(dict.fromkeys(name for parity in parities for name in parity.lacking)),
        "checked": len(found),
        **{str(verdict): sum(one.verdict == verdict for one in found) for verdict in VERDICTS},
        "differences": [
            {
                "id": one.id,
                "verdict": one.verdict,
                "reason": one.reason,
                "hf": [theirs.tokens for theirs in one.reference],
                "hf_texts": [_text(engine, result, parity.options, theirs.tokens) for theirs in one.reference],
            }
            for result, one, parity in zip(results, found, parities, strict=True)
            if one.verdict not in ("equal", "rescored")
        ],
    }


def race(
    engine: Engine,
    generate: Callable[[list[Request]], object],
    parity: Parity,
    results: Sequence[Result],
    found: Sequence[Check],
) -> dict[str, Any]:
    """The entry `speed`: both sides on one batch of prompts. On a GPU each runs once before, to compile and plan."""
    device, prompts = engine.model.device, [result.prompt_ids for result in results[:TIMED_PROMPTS]]
    for _ in tqdm(range(2 if device.type == "cuda" else 1), desc="timing against batched HF", unit="round"):
        engine.clear_cache()  # it holds these very prompts
        ours, _ = timed(device, lambda: generate([Request(prompt) for prompt in prompts]))
        theirs, batched = timed(device, lambda: parity.hf.generate(prompts))
    agreeing = sum(
        [one.tokens for one in together[: len(alone.reference)]] == [one.tokens for one in alone.reference]
        for together, alone in zip(batched, found, strict=False)
    )
    return {
        "prompts": len(prompts),
        "seconds": ours,
        "hf_seconds": theirs,
        "hf_equal_to_itself": None if parity.random else agreeing,
    }
