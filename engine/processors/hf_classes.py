"""What the engine knows of HF's own processor classes."""

import inspect
from collections import Counter
from collections.abc import Sequence

from decodelab.engine.inputs.batch_row import BatchRow
from decodelab.engine.inputs.request_spec import RequestSpec

# HF's processors that remember earlier calls, and those that expect a fixed number of rows.
_REMEMBERING = (
    "ClassifierFreeGuidanceLogitsProcessor",
    "SynthIDTextWatermarkLogitsProcessor",
    "UnbatchedClassifierFreeGuidanceLogitsProcessor",
)
_OF_A_BATCH = (
    "EncoderNoRepeatNGramLogitsProcessor",
    "EncoderRepetitionPenaltyLogitsProcessor",
    "PrefixConstrainedLogitsProcessor",
)
# The option that each of HF's classes implements.
BUILT_IN = {
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "RepetitionPenaltyLogitsProcessor": "repetition_penalty",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "MinNewTokensLengthLogitsProcessor": "min_new_tokens",
    "ForcedBOSTokenLogitsProcessor": "forced_bos_token_id",
    "ForcedEOSTokenLogitsProcessor": "forced_eos_token_id",
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
}


def check(specs: Sequence[RequestSpec]) -> None:
    """Refuse the HF processors that would give wrong results without a word."""
    users = Counter(id(inspect.unwrap(one)) for spec in specs for one in spec.options.logits_processor)
    for spec in specs:
        for processor in map(inspect.unwrap, spec.options.logits_processor):
            name, kinds = type(processor).__name__, {kind.__name__ for kind in type(processor).__mro__}
            # Under a draft, the drop-in has a single row, and shows one of its paths at a time.
            shows_batch = isinstance(spec.request, BatchRow) and spec.request.batch.hf_search
            tied = kinds.intersection(_REMEMBERING if shows_batch else _REMEMBERING + _OF_A_BATCH)
            if tied and not spec.as_in_hf:
                strategy = type(spec.strategy).__name__
                raise ValueError(f"logits_processor: {name} depends on HF's rows, which {strategy} does not keep")
            if tied and users[id(processor)] > 1 and not spec.lockstep:
                raise ValueError(f"logits_processor: {name} is tied to one batch, so each prompt needs one of its own")
            if (option := BUILT_IN.get(name)) and getattr(spec.options, option) != getattr(type(spec.options), option):
                raise ValueError(f"logits_processor: {name} would replace {option}; give only one of them")
