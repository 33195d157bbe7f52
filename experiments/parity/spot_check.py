"""A decoding run's first prompts against HF: their outputs, and the time that they take."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import cast

from tqdm import tqdm

from decodelab import Engine, Output, Request, Result
from decodelab.engine.inputs.options import Options
from decodelab.engine.results.output_text import FinishReason
from decodelab.engine.text.detokenizer import Detokenizer
from decodelab.experiments.config.errors import say
from decodelab.experiments.hf.reference import eager_attention
from decodelab.experiments.parity.speed import BATCH, hf_equal_to_itself, time_in_turns
from decodelab.experiments.parity.verdicts import Check, Parity
from decodelab.experiments.runs import attempts
from decodelab.experiments.runs.formats import (
    Attempt,
    OutputLine,
    ParityDifference,
    ParityEntry,
    SpeedEntry,
    StoredOutput,
)


def as_stored(result: Result, line: OutputLine) -> Result:
    """What is checked is what the folder holds. `result` is the line's prompt decoded now, and lends it its trace."""
    if not line["outputs"]:
        return result
    outputs = list(map(_output, line["outputs"]))
    same = [output.token_ids for output in outputs] == [output.token_ids for output in result.outputs]
    if not same:
        say(f"note: prompt {result.id} now gives other tokens; the saved ones are kept, and checked")
    return dataclasses.replace(result, outputs=outputs, error=None, trace=result.trace if same else None)


def _output(stored: StoredOutput) -> Output:
    """With the fields that are checked."""
    return Output(
        id=stored["id"],
        index=stored["index"],
        token_ids=stored["token_ids"],
        text=stored["text"],
        score=stored["score"],
        logprob=stored["logprob"],
        token_logprobs=stored["token_logprobs"],
        finish_reason=cast(FinishReason, stored["finish_reason"]),
        given=stored.get("given", []),
        fed_embeddings=stored.get("fed_embeddings", False),
    )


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


def _difference(engine: Engine, result: Result, found: Check, options: Options) -> ParityDifference:
    """HF's texts are what its tokens add to the prompt, as our outputs' texts are."""
    prompt = [] if engine.model.config.is_encoder_decoder else result.prompt_ids
    cursor = Detokenizer(engine.tokenizer, options.skip_special_tokens).after(prompt)
    return {
        "id": found.id,
        "verdict": found.verdict,
        "reason": found.reason,
        "hf": [list(theirs.tokens) for theirs in found.reference],
        "hf_texts": [cursor.rest(theirs.tokens) for theirs in found.reference],
    }


def describe(
    engine: Engine, results: Sequence[Result], found: Sequence[Check], parities: Sequence[Parity]
) -> ParityEntry:
    counts = Counter(one.verdict for one in found)
    return {
        "reference": repr(parities[0].reference),
        "same_algorithm": all(parity.exact for parity in parities),
        "beyond_hf": list(dict.fromkeys(name for parity in parities for name in parity.lacking)),
        "checked": len(found),
        "equal": counts["equal"],
        "near_tie": counts["near_tie"],
        "different": counts["different"],
        "rescored": counts["rescored"],
        "fault": counts["fault"],
        "differences": [
            _difference(engine, result, one, parity.options)
            for result, one, parity in zip(results, found, parities, strict=True)
            if one.differs
        ],
    }


def time_against_hf(
    engine: Engine,
    generate: Callable[[list[Request]], object],
    parity: Parity,
    results: Sequence[Result],
    found: Sequence[Check],
) -> SpeedEntry:
    """Both sides on one batch of prompts."""
    prompts = [result.prompt_ids for result in results[:BATCH]]
    ours, theirs = time_in_turns(
        engine, lambda: generate([Request(prompt) for prompt in prompts]), lambda: parity.hf.generate(prompts)
    )
    return {
        "prompts": len(prompts),
        "seconds": ours.seconds,
        "hf_seconds": theirs.seconds,
        "hf_equal_to_itself": hf_equal_to_itself(parity, theirs.result, found[:BATCH]),
    }
