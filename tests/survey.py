"""Sorts every generating model type in transformers' auto mappings by what the paged path makes of a tiny one.

    python -m tests.survey [TYPE ...]

It prints a line for each type and then the counts, and fails if any type is wrong.
"""

import random
import sys
import warnings
from collections import Counter
from contextlib import redirect_stdout
from typing import NamedTuple

import transformers
from transformers.models.auto import modeling_auto

from decodelab import BeamHF, Engine, Greedy, Request
from decodelab.engine.models import support
from tests.any_model import REACH, VOCAB, any_model
from tests.references import assert_matches, hf_outputs

MAPPINGS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
VERDICTS = "equal", "refused", "unbuilt", "wrong"


class Finding(NamedTuple):
    group: str
    verdict: str
    cause: str = ""


def mixed_batch(mapping):
    """Two of its prompts are longer than a window, and the third grows past one. So must a decoder after an encoder."""
    rng, new = random.Random(0), REACH + 4 if mapping == "seq2seq" else 7
    options = {"max_new_tokens": new, "min_new_tokens": new - 2, "eos_token_id": [2]}
    plans = (3 * REACH, BeamHF(3, num_return_sequences=3)), (REACH - 4, BeamHF(2)), (2 * REACH - 2, Greedy())
    return [
        Request([rng.randrange(3, VOCAB - 1) for _ in range(length)], strategy, **options) for length, strategy in plans
    ]


def surveyed(kind, mapping):
    group, requests = mapping, mixed_batch(mapping)
    try:
        group = "recurrent" if support.is_recurrent(transformers.CONFIG_MAPPING[kind]()) else group
        model = any_model(kind, encoder_decoder=mapping == "seq2seq")
        group = "recurrent" if support.is_recurrent(model.config) else group
        expected = [hf_outputs(model, one.prompt, one.strategy, **one.options) for one in requests]
    except Exception as error:
        return Finding(group, "unbuilt", _brief(error))
    try:
        engine = Engine(model, block_size=4, chunk_size=16)
    except support.UnsupportedModel as error:
        return Finding(group, "refused", _cause(error))
    except Exception as error:
        return Finding(group, "wrong", _brief(error))
    try:
        results = engine.generate(requests)
        if too_long := [result.error for result in results if "exceed the model's context" in (result.error or "")]:
            return Finding(group, "refused", _cause(too_long[0]))
        for result, outputs in zip(results, expected, strict=True):
            assert_matches(result, outputs)
    except Exception as error:
        return Finding(group, "wrong", _brief(error))
    return Finding(group, "equal", "; ".join(engine.stats.slow_paths))


def _cause(refusal):
    return str(refusal).removeprefix("unsupported model: ").partition(". Engine(")[0]


def _brief(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def main(kinds):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    if unknown := set(kinds).difference(*MAPPINGS.values()):
        sys.exit(f"no generating model has the type {min(unknown)!r}")
    counts = Counter()
    for mapping, names in MAPPINGS.items():
        for kind in (name for name in names if name in kinds or not kinds):
            with redirect_stdout(None):  # Reformer prints its warnings
                finding = surveyed(kind, mapping)
            counts[finding[:2]] += 1
            print(f"{finding.group:10}{kind:28}{finding.verdict:9}{finding.cause}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for group in ("causal", "recurrent", "seq2seq"):
        print(f"{group:10}" + ", ".join(f"{counts[group, verdict]} {verdict}" for verdict in VERDICTS))
    return int(any(verdict == "wrong" for _, verdict in +counts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
