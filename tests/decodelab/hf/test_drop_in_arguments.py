"""The drop-in against `model.generate`, argument by argument."""

import copy
import inspect
import itertools
import random
from functools import partial
from unittest import mock

import pytest
import torch
import transformers as hf

import decodelab
from decodelab.hf import settings as hf_settings
from tests.models import DEVICE, SEQ2SEQ, VOCAB, byte_tokenizer, shared, tiny
from tests.references import needs_pinned_rules
from tests.sweeps import sweep

pytestmark = pytest.mark.filterwarnings(  # from HF
    "ignore:Using the model-agnostic", "ignore:Unfeasible length", "ignore:`past_key_values` is deprecated"
)

tensor = partial(torch.tensor, device=DEVICE)
IDS = tensor([[7, 7, 7, 3, 4], [1, 2, 3, 4, 5], [7, 7, 7, 7, 9]])
MASK = (IDS != 7).long()
SCORES = {"return_dict_in_generate": True, "output_scores": True}
SYNTH_ID = {"keys": [5, 8, 13], "ngram_len": 3}


def inputs(model):
    """An encoder's are padded on the right."""
    flip = model.config.is_encoder_decoder
    return {"input_ids": IDS.flip(1) if flip else IDS, "attention_mask": MASK.flip(1) if flip else MASK}


def both_ways(model):
    return partial(decodelab.generate, model), partial(model.generate, custom_generate=decodelab.generate)


def assert_as_hf(model, **settings):
    """HF is made to draw our samples, which are then equal if the scores are."""
    settings = inputs(model) | {"max_new_tokens": 8, "pad_token_id": 7} | SCORES | settings
    found, theirs = [call(**copy.deepcopy(settings)) for call in both_ways(model)], None
    for ours in found:
        if theirs is None or settings.get("do_sample"):  # without draws, one run of HF serves both ways
            draws = iter(ours.sequences[:, -len(ours.scores) :].T[..., None])
            with mock.patch("torch.multinomial", lambda *_, draws=draws, **__: next(draws)):
                theirs = model.generate(**copy.deepcopy(settings))
        assert type(ours) is type(theirs)
        torch.testing.assert_close(ours.sequences, theirs.sequences)
        if "sequences_scores" in theirs:
            torch.testing.assert_close(ours.sequences_scores, theirs.sequences_scores, atol=1e-3, rtol=1e-3)
            continue
        scores, expected = torch.stack(ours.scores), torch.stack(theirs.scores)
        running = scores.any(2)
        torch.testing.assert_close(scores[running], expected[running], atol=1e-3, rtol=1e-3)
    return ours


def allowed(row, ids):
    return [token for token in range(VOCAB) if (token + row + len(ids)) % 4]


def tilted(ids, scores):
    """It commutes with no other processor."""
    return scores * 1.3 + torch.arange(VOCAB, device=DEVICE).roll(ids.shape[1]) / 10


PROCESSORS = {
    "guidance_scale": 1.7,
    "sequence_bias": [[[5], 1.5], [[7, 9, 3], 4.0]],
    "encoder_repetition_penalty": 1.6,
    "repetition_penalty": 1.4,
    "no_repeat_ngram_size": 2,
    "encoder_no_repeat_ngram_size": 2,
    "bad_words_ids": [[3, 8], [11], [2], [7, 9, 1]],
    "min_length": 8,
    "min_new_tokens": 4,
    "prefix_allowed_tokens_fn": allowed,
    "forced_bos_token_id": 5,
    "forced_eos_token_id": 2,
    "remove_invalid_values": True,
    "exponential_decay_length_penalty": (2, 1.4),
    "suppress_tokens": [12, VOCAB],
    "begin_suppress_tokens": [13, 14, 0],
    "logits_processor": [tilted],
    "watermarking_config": hf.WatermarkingConfig(context_width=2),
    "renormalize_logits": True,
}
WARPERS = {"temperature": 0.7, "top_h": 0.8, "top_k": 9, "top_p": 0.9, "min_p": 0.05, "typical_p": 0.9}
WARPERS |= {"epsilon_cutoff": 0.02, "eta_cutoff": 0.03}
MODES = {
    "greedy": {},
    "beams": {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.5, "early_stopping": True},
    "sampling": {"do_sample": True, "num_return_sequences": 2},
}


@needs_pinned_rules
@pytest.mark.parametrize("seed", sweep(range(5), quick=[0, 1]))
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", ["llama", "t5", "bart"])
def test_any_mix_of_processors_acts_in_hfs_order(family, mode, seed):
    rng = random.Random(f"{family}{mode}{seed}")
    choices = PROCESSORS | (WARPERS if mode == "sampling" else {})
    settings = {name: value for name, value in choices.items() if not seed or rng.random() < 0.35}
    if "exponential_decay_length_penalty" in settings:  # it would overflow at the lowest float
        settings.pop("remove_invalid_values", None)
    if family == "t5":
        settings.pop("guidance_scale", None)
    torch.manual_seed(seed)
    assert_as_hf(shared(family), eos_token_id=[2, 6], **MODES[mode], **settings)


# For each argument, a value that asks for something, and the settings under which HF reads it.
BEAMS, SAMPLING, EOS = {"num_beams": 3}, {"do_sample": True}, {"eos_token_id": list(range(2, 11))}
GUIDED = {"guidance_scale": 3.0}
TAKES_EFFECT = {
    **{name: (value, EOS if "min" in name else {}) for name, value in PROCESSORS.items()},
    **{name: (value, SAMPLING) for name, value in WARPERS.items()},
    "min_length": (11, EOS),
    "encoder_no_repeat_ngram_size": (1, {}),
    "exponential_decay_length_penalty": ((1, 3.0), {"eos_token_id": 2}),
    "forced_bos_token_id": (5, {"input_ids": IDS[:, :1], "attention_mask": None, "pad_token_id": 0}),
    "forced_eos_token_id": ([9, 4], {}),
    "remove_invalid_values": (True, {"suppress_tokens": None, "bad_words_ids": [[3]]}),
    "max_length": (8, {"max_new_tokens": None}),
    "max_new_tokens": (3, {}),
    "max_time": (0.0, {}),
    "do_sample": (True, {}),
    "num_beams": (3, {}),
    "num_return_sequences": (2, BEAMS),
    "length_penalty": (2.0, BEAMS),
    "early_stopping": (True, BEAMS | EOS | {"length_penalty": 3.0}),
    "eos_token_id": (list(range(9)), {}),
    "pad_token_id": (1, EOS),
    "bos_token_id": (3, {"input_ids": None, "attention_mask": None, "bos_token_id": 4}),
    "stopping_criteria": ([hf.MaxLengthCriteria(7)], {}),
    "negative_prompt_ids": (IDS.roll(1, 0), GUIDED),
    "negative_prompt_attention_mask": (MASK, GUIDED | {"negative_prompt_ids": IDS}),
    "output_logits": (True, {}),
}
CHANGES_NOTHING = {
    "use_cache": False,
    "cache_config": {},
    "max_cache_len": 64,
    "prefill_chunk_size": 2,
    "disable_compile": True,
    "compile_config": hf.CompileConfig(),
    "continuous_batching_config": hf.ContinuousBatchingConfig(),
    "low_memory": True,
    "assistant_confidence_threshold": 0.9,
    "assistant_lookbehind": 3,
    "target_lookbehind": 3,
}
REFUSED = {
    "cache_implementation": ("quantized", {}),
    "output_attentions": (True, SCORES),
    "output_hidden_states": (True, SCORES),
    "synced_gpus": (True, {}),
    "custom_generate": ("someone/recipe", {}),
    "token_healing": (True, {}),
    "is_assistant": (True, {}),
    "use_mtp": (True, {}),
    "speculation_type": ("dflash", {}),
    "assistant_early_exit": (1, {}),
    "assistant_ensemble_weight": (0.5, {}),
    "penalty_alpha": (0.6, {}),
    "dola_layers": ("high", {}),
    "num_beam_groups": (3, BEAMS),
    "diversity_penalty": (1.0, BEAMS | {"num_beam_groups": 3}),
    "constraints": ([object()], {}),
    "force_words_ids": ([[3]], {}),
}
OWN_TESTS = {
    *("inputs", "generation_config", "streamer", "stop_strings", "decoder_start_token_id"),
    *("return_dict_in_generate", "output_scores", *hf_settings.SPECULATION),
}


def test_every_field_and_parameter_of_hfs_has_a_case():
    fields = {name for name in vars(hf.GenerationConfig()) if not name.startswith("_")} - {"transformers_version"}
    parameters = set(inspect.signature(hf.GenerationMixin.generate).parameters) - {"self", "kwargs"}
    assert (fields | parameters).difference(TAKES_EFFECT, CHANGES_NOTHING, REFUSED, OWN_TESTS) == set()


@needs_pinned_rules
@pytest.mark.parametrize("name", TAKES_EFFECT)
def test_an_argument_changes_the_result_as_in_hf(name):
    def outcome(output):
        steps = (output.get(field, ()) for field in ("scores", "logits", "sequences_scores"))
        return output.sequences.tolist(), [step.tolist() for step in itertools.chain(*steps)]

    value, context = TAKES_EFFECT[name]
    found = []
    for settings in context, context | {name: value}:
        torch.manual_seed(0)
        found.append(outcome(assert_as_hf(shared(), **settings)))
    assert found[0] != found[1]


@pytest.mark.parametrize("name", CHANGES_NOTHING)
def test_an_argument_that_only_tunes_hf_is_accepted(name):
    assert_as_hf(shared(), **{name: CHANGES_NOTHING[name]})


@pytest.mark.parametrize("name", REFUSED)
def test_an_argument_that_the_engine_cannot_mean_is_refused_by_name(name):
    value, context = REFUSED[name]
    with pytest.raises(ValueError, match=f"not supported.*{name}="):
        decodelab.generate(shared(), IDS, **context, **{name: value})


@pytest.mark.parametrize(
    "settings",
    [
        {"penalty_alpha": 0.6, **SAMPLING},
        {"diversity_penalty": 1.0, "dola_layers": "high", **BEAMS},
        {"cache_implementation": "static"},
        {"labels": IDS, "synced_gpus": False, "trust_remote_code": True, "pixel_values": None},
        {"position_ids": (MASK.cumsum(1) - 1).masked_fill(MASK == 0, 1), **BEAMS},
        {"past_key_values": hf.DynamicCache(), **BEAMS},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_what_asks_for_nothing_is_accepted(settings):
    assert_as_hf(shared(), **settings)


def test_a_config_may_be_spread_into_arguments():
    settings = hf.GenerationConfig(max_new_tokens=4, num_beams=2, output_attentions=True).to_dict()
    assert torch.equal(
        decodelab.generate(shared(), IDS, **settings), shared().generate(IDS, max_new_tokens=4, num_beams=2)
    )


def test_token_types_are_accepted_only_where_they_ask_for_nothing():
    zeros = torch.zeros_like(IDS)
    assert torch.equal(decodelab.generate(shared(), IDS, token_type_ids=zeros), shared().generate(IDS))
    with pytest.raises(ValueError, match="token_type_ids"):
        decodelab.generate(shared(), IDS, token_type_ids=MASK)
    gpt2 = shared("gpt2")
    assert not torch.equal(gpt2.generate(IDS, token_type_ids=zeros), gpt2.generate(IDS))
    for call in both_ways(gpt2):
        with pytest.raises(ValueError, match="token_type_ids for GPT-2"):
            call(IDS, token_type_ids=zeros)


def test_inputs_that_ask_for_something_are_refused_either_way():
    causal, t5, filled = shared(), shared("t5"), hf.DynamicCache()
    with torch.no_grad():
        causal(IDS[:, :2], past_key_values=filled)
        encoded = t5.get_encoder()(IDS)
    for model, name, value in (
        (causal, "position_ids", MASK.cumsum(1)),
        (causal, "past_key_values", filled),
        (causal, "synced_gpus", True),
        (t5, "encoder_outputs", encoded),
    ):
        for call in both_ways(model):
            with pytest.raises(ValueError, match=f"not supported: ({name}|cache)"):
                call(IDS, attention_mask=MASK, **{name: value})


def test_positional_arguments_come_in_hfs_order():
    theirs = list(inspect.signature(hf.GenerationMixin.generate).parameters)[1:-1]
    assert list(inspect.signature(decodelab.generate).parameters)[1 : len(theirs) + 1] == theirs
    config = hf.GenerationConfig(max_new_tokens=9, guidance_scale=2.0)
    arguments = IDS, config, [tilted], [hf.MaxLengthCriteria(11)], allowed, False, None, None, IDS.flip(0), MASK.flip(0)
    assert torch.equal(decodelab.generate(shared(), *arguments), shared().generate(*arguments))


def test_it_may_be_called_by_the_users_own_custom_generate():
    model = shared("t5")
    ours = model.generate(IDS, custom_generate=lambda *args, **kwargs: decodelab.generate(*args, **kwargs), **BEAMS)
    assert torch.equal(ours, model.generate(IDS, **BEAMS))


def test_a_generate_that_hides_its_arguments_is_named():
    def generate(model, ids, custom_generate):
        config = model.generate(ids, custom_generate=lambda *_, generation_config, **__: generation_config)
        return custom_generate(model, ids, generation_config=config)

    with pytest.raises(RuntimeError, match=r"no variable .*streamer"):
        generate(shared(), IDS, decodelab.generate)


REPLACEMENTS = {
    "min_length": ({"min_length": 13}, hf.MinLengthLogitsProcessor(7, EOS["eos_token_id"], DEVICE)),
    "min_length beside min_new_tokens": ({"min_new_tokens": 3}, hf.MinLengthLogitsProcessor(12, 4, DEVICE)),
    "min_new_tokens": ({"min_new_tokens": 3}, hf.MinNewTokensLengthLogitsProcessor(5, 7, 4, DEVICE)),
    "min_new_tokens beside min_length": ({"min_length": 8}, hf.MinNewTokensLengthLogitsProcessor(5, 7, 4, DEVICE)),
    "sequence_bias": ({"sequence_bias": [[[5], 9.0]]}, hf.SequenceBiasLogitsProcessor({(1,): 2.0})),
    "repetition_penalty": ({"repetition_penalty": 1.1}, hf.RepetitionPenaltyLogitsProcessor(3.0)),
    "nested": ({"repetition_penalty": 1.5}, hf.LogitsProcessorList([hf.RepetitionPenaltyLogitsProcessor(3.0)])),
    "no_repeat_ngram_size": ({"no_repeat_ngram_size": 1}, hf.NoRepeatNGramLogitsProcessor(3)),
    "bad_words_ids": ({"bad_words_ids": [[1], [12]]}, hf.NoBadWordsLogitsProcessor([[13]])),
    "forced_bos_token_id": ({"forced_bos_token_id": 1}, hf.ForcedBOSTokenLogitsProcessor(12)),
    "forced_eos_token_id": ({"forced_eos_token_id": 2}, hf.ForcedEOSTokenLogitsProcessor(7, 3, DEVICE)),
    "suppress_tokens": ({"suppress_tokens": [1]}, hf.SuppressTokensLogitsProcessor([13], DEVICE)),
    "begin": ({"begin_suppress_tokens": [1]}, hf.SuppressTokensAtBeginLogitsProcessor([13], 5, DEVICE)),
    "decay": ({"exponential_decay_length_penalty": (0, 9.0)}, hf.ExponentialDecayLengthPenalty((1, 1.2), 2, 5)),
    "a warper is never replaced": ({"temperature": 0.5}, hf.TemperatureLogitsWarper(0.8)),
}


@needs_pinned_rules
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", REPLACEMENTS)
def test_a_processor_of_a_built_ins_class_takes_its_place(case, mode):
    settings, processor = REPLACEMENTS[case]
    if case == "nested":  # HF's outer list would ask this one for its `kwargs`
        processor = type("Nested", (hf.LogitsProcessorList,), {"__call__": lambda self, a, b: self[0](a, b)})(processor)
    torch.manual_seed(0)
    model = shared("t5" if "bos" in case else "llama")
    assert_as_hf(model, **EOS, **MODES[mode], **settings, logits_processor=[tilted, processor])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("settings", "criterion"),
    [
        ({"forced_eos_token_id": 2, "eos_token_id": 2}, hf.MaxLengthCriteria(9)),
        ({"eos_token_id": [2, 6], "early_stopping": "never", "length_penalty": 2.0}, hf.MaxLengthCriteria(10)),
        ({"eos_token_id": 4, "min_new_tokens": 2, "bad_words_ids": [[4], [3]]}, hf.EosTokenCriteria([3, 6, 16])),
        ({"eos_token_id": [2, 4, 11]}, hf.EosTokenCriteria(16)),
        ({"max_time": 0.0}, hf.MaxTimeCriteria(1e9)),
    ],
    ids=["length", "never", "more ends", "fewer ends", "time"],
)
def test_a_criterion_of_a_built_ins_class_takes_its_place(settings, criterion, mode):
    torch.manual_seed(0)
    assert_as_hf(shared(), **MODES[mode] | settings, stopping_criteria=[criterion])


def test_a_criterion_may_lift_the_limit_or_replace_the_stop_strings():
    assert_as_hf(shared(), forced_eos_token_id=3, stopping_criteria=[hf.MaxLengthCriteria(16)])
    tokenizer = byte_tokenizer()
    settings = {"stop_strings": list("!\"#$%&'()"), "tokenizer": tokenizer, "eos_token_id": 18}
    settings |= {"stopping_criteria": [hf.StopStringCriteria(tokenizer, "+")]}
    assert torch.equal(decodelab.generate(shared(), IDS, **settings), shared().generate(IDS, **settings))


def test_time_runs_out_for_all_rows_at_the_same_step():
    timer, ticks = hf.MaxTimeCriteria(4.5, initial_timestamp=0), itertools.count()
    with mock.patch("transformers.generation.stopping_criteria.time", mock.Mock(time=lambda: next(ticks))):
        ours = decodelab.generate(shared(), IDS, pad_token_id=0, stopping_criteria=[timer])
    assert IDS.shape[1] + 1 < ours.shape[1] < IDS.shape[1] + 20
    assert torch.equal(ours, shared().generate(IDS, max_length=ours.shape[1]))


@needs_pinned_rules
@pytest.mark.parametrize(
    "settings",
    [
        {"no_repeat_ngram_size": 1, "repetition_penalty": 2.0},
        {"sequence_bias": [[[7, 9, 3], 20.0]], "repetition_penalty": 2.0},
        {"bad_words_ids": [[7, 9, token] for token in range(15)]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_kernels_see_padding_where_hfs_processors_do(settings, pace):
    assert_as_hf(shared(), **settings)
    assert_as_hf(shared(), **settings, attention_mask=MASK * tensor([1, 0, 1, 1, 1]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "watermark",
    [hf.SynthIDTextWatermarkingConfig(**SYNTH_ID), hf.WatermarkingConfig(seeding_scheme="selfhash", context_width=2)],
    ids=["synth_id", "selfhash"],
)
def test_each_watermark_is_hfs(watermark, mode):
    torch.manual_seed(0)
    assert_as_hf(shared(vocab_size=64), watermarking_config=watermark, max_new_tokens=4, **MODES[mode])


@needs_pinned_rules
def test_beam_sampling_warps_before_it_renormalises():
    settings = {"num_beams": 2, "do_sample": True, "eos_token_id": [2, 6], "max_new_tokens": 1, "top_k": 2, **SCORES}
    settings |= {"temperature": 0.6, "renormalize_logits": True, "watermarking_config": hf.WatermarkingConfig()}
    ours, theirs = decodelab.generate(shared(), IDS, **settings), shared().generate(IDS, **settings)
    torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_one_negative_prompt_serves_every_row_and_beam(family):
    model, settings = shared(family), {"guidance_scale": 2.0, "num_beams": 2, "max_new_tokens": 6}
    negative = {"negative_prompt_ids": IDS[:1], "negative_prompt_attention_mask": MASK[:1]}
    expected = model.generate(IDS, **settings, **{name: value.repeat(6, 1) for name, value in negative.items()})
    for call in both_ways(model):
        assert torch.equal(call(IDS, **settings, **negative), expected)


@pytest.mark.parametrize("mode", ["greedy", "sampling"])
def test_remove_invalid_values_mends_a_models_nan(mode, pace):
    model = tiny()
    with torch.no_grad():
        model.lm_head.weight[5] = torch.nan
    torch.manual_seed(0)
    assert_as_hf(model, remove_invalid_values=True, sequence_bias=[[[t], -4.0] for t in range(6, VOCAB)], **MODES[mode])
    with pytest.raises(ValueError, match="NaN"):
        decodelab.generate(model, IDS)


def test_a_ban_by_the_lowest_float_takes_no_place_among_the_finished_beams():
    settings = {"num_beams": 2, "num_return_sequences": 2, "early_stopping": True, "eos_token_id": [0, 1, 2]}
    assert_as_hf(shared("bart"), forced_bos_token_id=5, remove_invalid_values=True, **settings)


def test_the_further_processors_go_with_a_draft():
    names = "encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "prefix_allowed_tokens_fn"
    settings = {name: PROCESSORS[name] for name in (*names, "remove_invalid_values", "watermarking_config")}
    settings |= {"attention_mask": MASK, "max_new_tokens": 12, "forced_eos_token_id": [3, 4]}
    expected = shared().generate(IDS, **settings)
    assert torch.equal(decodelab.generate(shared(), IDS, assistant_model=shared(), **settings), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", sweep(SEQ2SEQ, quick=["bart"]))
def test_a_decoder_prompt_is_continued_as_in_hf(family, mode):
    model, long = shared(family), torch.randint(2, VOCAB, (3, 37), generator=torch.Generator().manual_seed(0))
    settings = MODES[mode] | {"eos_token_id": [2, 6], "forced_bos_token_id": 5, "forced_eos_token_id": 2}
    settings |= {"no_repeat_ngram_size": 3, "repetition_penalty": 1.3, "begin_suppress_tokens": [3, 4]}
    started = tensor([[1, 4, 8], [3, 3, 9], [1, 5, 5]])
    torch.manual_seed(0)
    assert_as_hf(model, **settings, decoder_input_ids=started, max_new_tokens=None, max_length=9, min_length=6)
    assert_as_hf(model, **settings, decoder_input_ids=long.to(DEVICE), decoder_attention_mask=long.to(DEVICE) > 0)
    assert_as_hf(model, **settings, decoder_input_ids=tensor([[1]] * 3))
    assert_as_hf(model, **settings, decoder_start_token_id=[3, 8, 3])


def test_a_decoder_prompt_may_be_far_longer_than_its_source(pace):
    prompt = torch.randint(2, VOCAB, (1, 1100), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    model, settings = shared("t5", max_position_embeddings=None), {"decoder_input_ids": prompt, "max_new_tokens": 3}
    assert torch.equal(decodelab.generate(model, IDS[:1], **settings), model.generate(IDS[:1], **settings))


def test_decoder_prompts_may_be_padded_only_where_that_shifts_no_position():
    prompts = tensor([[7, 7, 1, 4], [1, 3, 9, 9], [7, 1, 5, 5]])
    settings = {"decoder_input_ids": prompts, "decoder_attention_mask": (prompts != 7).long()}
    assert_as_hf(shared("t5"), **settings, **BEAMS)
    with pytest.raises(ValueError, match="decoder_attention_mask"):
        decodelab.generate(shared("bart"), IDS, **settings)
    with pytest.raises(ValueError, match="decoder_attention_mask"):
        decodelab.generate(shared("t5"), IDS, **{name: value.flip(1) for name, value in settings.items()})
    with pytest.raises(ValueError, match="decoder_input_ids holds -100"):
        decodelab.generate(shared("t5"), IDS, decoder_input_ids=prompts.where(prompts != 7, -100))


def test_a_streamer_and_a_draft_start_from_the_decoder_prompt():
    model, settings = shared("bart"), {"decoder_input_ids": IDS[:, 2:], "max_new_tokens": 6}
    found = []
    for call in (model.generate, *both_ways(model), partial(decodelab.generate, model, assistant_model=model)):
        call(IDS, streamer=(streamer := mock.Mock()), **settings)
        found.append([put.args[0].tolist() for put in streamer.put.mock_calls])
    assert found[1:] == found[:1] * 3


@pytest.mark.parametrize("way", ["in its place", "custom_generate"])
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_seq2seq_trainer_gets_hfs_predictions(family, way, own_accelerate_state, tmp_path):
    model, tokenizer = tiny(family, pad_token_id=0, eos_token_id=2), byte_tokenizer()
    tokenizer.pad_token = "<end>"
    data = [{"input_ids": list(range(3, 5 + i)), "labels": list(range(4 + i, 11))} for i in range(5)]
    arguments = hf.Seq2SeqTrainingArguments(
        tmp_path, predict_with_generate=True, per_device_eval_batch_size=3, dataloader_pin_memory=False, report_to=[]
    )
    collator = hf.DataCollatorForSeq2Seq(tokenizer, model)
    predict = partial(hf.Seq2SeqTrainer(model, arguments, collator).predict, data, num_beams=2, max_length=9)
    expected = predict().predictions
    if way == "in its place":
        model.generate = partial(decodelab.generate, model)
    ours = predict() if way == "in its place" else predict(custom_generate=decodelab.generate)
    assert ours.predictions.tolist() == expected.tolist()
    assert decodelab.hf.drop_in.engine_of(model).stats.steps


def test_a_compiled_model_shares_the_engine_of_the_model_inside():
    model, settings = tiny(), {"guidance_scale": 2.0, "max_new_tokens": 5}
    compiled = torch.compile(model, backend="eager")
    assert torch.equal(decodelab.generate(compiled, IDS, **settings), model.generate(IDS, **settings))
    assert decodelab.hf.drop_in.engine_of(model).stats.steps
