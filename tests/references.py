"""What the engine is compared with: HF `generate`, and searches written without a cache."""

import pytest
import torch
import transformers
from packaging.version import Version

from decodelab import BeamHF, BeamLegacy
from tests.models import VOCAB

needs_pinned_rules = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="older transformers differ in this rule"
)


def close(value):
    return pytest.approx(value, rel=1e-4, abs=1e-4)


def random_prompt(rng, longest=40, vocab=VOCAB):
    return [rng.randrange(vocab) for _ in range(rng.randint(1, longest))]


def hf_outputs(model, prompt, strategy, eos_token_id=(), **options):
    """(tokens, score) of each sequence that HF returns for one unpadded prompt. Greedy has no score."""
    ids = torch.tensor([prompt], device=model.device)
    if "bad_words_ids" in options:
        options["bad_words_ids"] = [list(word) for word in options["bad_words_ids"]]
    if "sequence_bias" in options:
        options["sequence_bias"] = dict(options["sequence_bias"])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        eos_token_id=list(eos_token_id) or None,
        return_dict_in_generate=True,
        output_scores=True,
        **{name: value for name, value in vars(strategy).items() if name != "sampling"},
        **{name: list(value) if isinstance(value, tuple) else value for name, value in options.items()},
    )
    sequences = output.sequences[:, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    if "sequences_scores" not in output:
        return [(sequences[0], None)]
    lengths = (output.beam_indices >= 0).sum(1).tolist()
    return [
        (row[:n], score) for row, n, score in zip(sequences, lengths, output.sequences_scores.tolist(), strict=True)
    ]


@torch.no_grad()
def next_logprobs_of_each(model, prompt, paths):
    """The paths have one length, so the batch needs no padding."""
    given = {"input_ids": [[*prompt, *tokens] for tokens in paths]}
    if model.config.is_encoder_decoder:
        start = model.config.decoder_start_token_id
        given = {"input_ids": [prompt] * len(paths), "decoder_input_ids": [[start, *tokens] for tokens in paths]}
    inputs = {name: torch.tensor(ids, device=model.device) for name, ids in given.items()}
    return model(**inputs, use_cache=False).logits[:, -1].double().log_softmax(-1).tolist()


def next_logprobs(model, prompt, tokens=()):
    return next_logprobs_of_each(model, prompt, [tokens])[0]


def token_logprobs(model, prompt, tokens):
    return [next_logprobs(model, prompt, tokens[:i])[token] for i, token in enumerate(tokens)]


def shrinking_beam(model, prompt, strategy, max_new_tokens, eos_token_id=(), min_new_tokens=0):
    alive, frozen = [([], 0.0)], []
    while alive:
        each = next_logprobs_of_each(model, prompt, [tokens for tokens, _ in alive])
        extensions = [
            ([*tokens, token], total + logprob)
            for (tokens, total), logprobs in zip(alive, each, strict=True)
            for token, logprob in enumerate(logprobs)
            if token not in eos_token_id or len(tokens) >= min_new_tokens
        ]
        kept = sorted(extensions, key=lambda beam: -beam[1])[: strategy.num_beams - len(frozen)]
        alive = [beam for beam in kept if beam[0][-1] not in eos_token_id and len(beam[0]) < max_new_tokens]
        frozen += [beam for beam in kept if beam not in alive]
    return sorted(frozen, key=lambda beam: -beam[1])[: strategy.num_return_sequences]


def assert_matches(result, expected):
    assert result.error is None
    assert [output.token_ids for output in result.outputs] == [tokens for tokens, _ in expected]
    for output, (_, score) in zip(result.outputs, expected, strict=True):
        if score is not None:
            assert output.score == close(score)


def assert_equals_hf(engine, requests, expected):
    """`expected` has the `hf_outputs` of each request. Returns the engine's results."""
    results = engine.generate(requests)
    for result, outputs in zip(results, expected, strict=True):
        assert_matches(result, outputs)
    return results


def assert_same(results, expected):
    """Two calls gave the same outputs."""
    assert len(results) == len(expected)
    for result, other in zip(results, expected, strict=True):
        assert other.error is None
        assert_matches(result, [(output.token_ids, output.score) for output in other.outputs])
        for output, same in zip(result.outputs, other.outputs, strict=True):
            assert (output.text, output.finish_reason) == (same.text, same.finish_reason)
            assert output.token_logprobs == close(same.token_logprobs)


def right_outputs(model, request):
    """What the request's own reference gives for it alone."""
    reference = shrinking_beam if isinstance(request.strategy, BeamLegacy) else hf_outputs
    return reference(model, request.prompt, request.strategy, **request.options)


def assert_right(model, request, result):
    assert_matches(result, right_outputs(model, request))


def random_options(rng):
    most = rng.randint(1, 20)
    eos = rng.sample(range(VOCAB), rng.randint(1, 3))
    return {"max_new_tokens": most, "min_new_tokens": rng.choice([0, 0, rng.randint(0, most)]), "eos_token_id": eos}


def random_beam(rng):
    width = rng.randint(2, 8)
    penalty = rng.choice([-1.0, -0.3, 0.0, 0.6, 1.0, 2.0])
    return BeamHF(width, penalty, rng.choice([True, False, "never"]), rng.randint(1, width))
