import gc
import random
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

import decodelab
from decodelab.hf import drop_in
from decodelab.hf import settings as hf_settings
from tests.models import DEVICE, FAMILIES, SEQ2SEQ, VOCAB, byte_tokenizer, scripted_model, shared, table_model, tiny
from tests.references import needs_pinned_rules
from tests.sweeps import sweep

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic", "ignore:Unfeasible length")  # from HF

IDS = torch.tensor([[7, 7, 7, 3, 4], [1, 2, 3, 4, 5], [7, 7, 7, 7, 9]], device=DEVICE)
MASK = (IDS != 7).long()


def assert_same(model, *args, **kwargs):
    ours, theirs = decodelab.generate(model, *args, **kwargs), model.generate(*args, **kwargs)
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs)
        return
    torch.testing.assert_close(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.get("beam_indices"), theirs.get("beam_indices"))
    torch.testing.assert_close(ours.get("sequences_scores"), theirs.get("sequences_scores"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", sweep(range(8), quick=range(4)))
@pytest.mark.parametrize("family", FAMILIES)
def test_padded_batches_get_hfs_shapes_padding_and_scores(family, seed):
    rng = random.Random(f"{family}{seed}")
    settings = {"max_new_tokens": rng.randint(1, 14), "eos_token_id": rng.choice([None, 0, 2, [4, 0, 11]])}
    settings |= {"pad_token_id": rng.choice([None, 0, 7]), "return_dict_in_generate": rng.random() < 0.7}
    if seed % 4:
        width = rng.randint(2, 4)
        settings |= {"num_beams": width, "num_return_sequences": rng.randint(1, width), "output_scores": seed > 1}
        settings |= {"length_penalty": rng.choice([0.0, 1.0, 2.0]), "early_stopping": rng.choice([True, "never"])}
    assert_same(shared(family), IDS, attention_mask=MASK, **settings)


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_length": 9},
        {"max_length": 9, "max_new_tokens": 12},
        {"min_length": 11, "eos_token_id": list(range(9))},
        {"min_length": 14, "min_new_tokens": 2, "eos_token_id": list(range(9))},
        {"min_new_tokens": 9, "max_new_tokens": 4, "eos_token_id": 1},
        {"forced_eos_token_id": 2, "eos_token_id": torch.tensor([2, 3]), "max_new_tokens": 5},
        {"do_sample": False, "temperature": 0.3, "top_k": 2, "use_cache": True, "repetition_penalty": 1.0},
        {"streamer": None, "logits_processor": [], "synced_gpus": False, "tokenizer": None, "custom_generate": None},
        {"eos_token_id": -1, "pad_token_id": 3},
    ],
    ids=str,
)
def test_lengths_and_neutral_values_mean_what_they_do_in_hf(settings, num_beams):
    assert_same(shared(), input_ids=IDS, attention_mask=MASK, num_beams=num_beams, **settings)


@pytest.mark.parametrize("eos", [7, 2])
def test_without_a_mask_pad_ids_are_padding_unless_they_are_eos(eos):
    assert_same(shared(), IDS, pad_token_id=7, eos_token_id=eos, num_beams=2)


def test_arguments_beat_a_given_config_which_beats_the_models():
    model = tiny()
    model.generation_config.update(num_beams=3, max_length=15, eos_token_id=[2, 5], bos_token_id=1)
    model.config.eos_token_id = 4  # HF does not read this
    config = GenerationConfig(length_penalty=2.0, max_new_tokens=6, num_return_sequences=2, num_beams=2)
    assert_same(model)
    assert_same(model, IDS, attention_mask=MASK)
    assert_same(model, IDS, config, attention_mask=MASK)
    assert_same(model, IDS, generation_config=config, attention_mask=MASK, num_beams=4, eos_token_id=None)


PROCESSORS = {
    "repetition_penalty": 1.4,
    "no_repeat_ngram_size": 3,
    "bad_words_ids": [[3, 8], [11]],
    "sequence_bias": [[[5], 1.0]],
    "suppress_tokens": [12],
    "begin_suppress_tokens": [13, 14],
    "min_new_tokens": 2,
    "eos_token_id": [2, 6],
    "max_new_tokens": 9,
}
FULL = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def callbacks():
    """Each counts from the padded prompt's end, or uses the row's number."""
    return {
        "logits_processor": LogitsProcessorList([lambda ids, scores: scores.roll(ids.shape[1] - 5, 1)]),
        "stopping_criteria": StoppingCriteriaList([lambda ids, _: ids[:, 5:].sum(1) > 60]),
        "prefix_allowed_tokens_fn": lambda row, ids: [t for t in range(VOCAB) if (t + row + len(ids)) % 3],
    }


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize("more", [PROCESSORS, callbacks(), PROCESSORS | callbacks()], ids=["options", "code", "both"])
def test_processors_and_callbacks_act_as_in_hf_and_as_its_custom_generate(num_beams, more):
    model, settings = (
        shared(),
        {"attention_mask": MASK, "num_beams": num_beams, "max_new_tokens": 9, "eos_token_id": 2} | more,
    )
    settings |= {"num_return_sequences": num_beams}
    assert_same(model, IDS, **settings)
    assert torch.equal(
        model.generate(IDS, custom_generate=decodelab.generate, **settings), model.generate(IDS, **settings)
    )


def test_as_custom_generate_it_samples_as_it_does_directly():
    settings = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "num_return_sequences": 3, "max_new_tokens": 6}
    found = []
    for call in (decodelab.generate, lambda m, *a, **k: m.generate(*a, custom_generate=decodelab.generate, **k)):
        torch.manual_seed(0)
        found.append(call(shared(), IDS[1:2], **settings))
    assert torch.equal(*found)
    assert len(found[0].unique(dim=0)) == 3
    assert not torch.equal(decodelab.generate(shared(), IDS[1:2], **settings), found[0])


@pytest.mark.parametrize("num_beams", [1, 3])
def test_scores_and_logits_are_hfs(num_beams, pace):
    model, settings = tiny(), PROCESSORS | FULL | {"num_beams": num_beams, "eos_token_id": None}
    settings |= {"min_new_tokens": None, "pad_token_id": 0}
    ours, theirs = decodelab.generate(model, IDS, **settings), model.generate(IDS, **settings)
    for name in ("scores", "logits"):
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-4, rtol=1e-4)


def test_sampling_takes_hfs_hidden_top_k():
    model = shared(vocab_size=300)
    for top_k, kept in ({}, 50), ({"top_k": 0}, 300):
        output = decodelab.generate(model, IDS, do_sample=True, max_new_tokens=1, **FULL, **top_k)
        assert output.scores[0].isfinite().sum(1).tolist() == [kept] * 3


@needs_pinned_rules
def test_prefix_allowed_tokens_fn_gets_the_prompts_number_for_each_sample():
    settings = {"do_sample": True, "num_return_sequences": 2, "prefix_allowed_tokens_fn": lambda row, _: [row]}
    assert_same(shared(), IDS, attention_mask=MASK, max_new_tokens=2, **settings)


def test_stop_strings_stop_where_hf_does():
    stops = {"stop_strings": ["!", '"', "#$", "%"], "tokenizer": byte_tokenizer(), "eos_token_id": 18}
    assert_same(shared(), IDS, attention_mask=MASK, **stops)
    assert_same(shared(), IDS, attention_mask=MASK, num_beams=3, num_return_sequences=3, **stops)


def test_a_streamer_gets_what_hf_gives_it(pace):
    def calls(generate):
        streamer = mock.Mock()
        generate(shared(), IDS, attention_mask=MASK, streamer=streamer, eos_token_id=[2, 4, 11, 16], pad_token_id=0)
        return [(name, [value.tolist() for value in args]) for name, args, _ in streamer.mock_calls]

    expected = calls(type(shared()).generate)
    assert calls(decodelab.generate) == expected
    assert (
        calls(lambda model, *args, **kwargs: model.generate(*args, custom_generate=decodelab.generate, **kwargs))
        == expected
    )


def test_the_default_length_stops_at_the_context():
    assert_same(shared("gpt2"), torch.ones(1, 250, dtype=torch.long, device=DEVICE))


def test_too_few_continuations_are_filled_up_with_dead_rows():
    model = table_model(3, {}, [0.5, 0.3, 0.2])
    settings = {"num_beams": 4, "num_return_sequences": 4, "return_dict_in_generate": True, "output_scores": True}
    output = decodelab.generate(model, IDS[1:2, :1], max_new_tokens=1, **settings)
    assert output.sequences[:, 1].tolist() == [0, 1, 2, 0]
    assert output.sequences_scores[3] == -1e9


def test_a_shipped_setting_that_cannot_be_honoured_is_refused_until_cleared():
    model = tiny()
    model.generation_config.update(token_healing=True)
    with pytest.raises(ValueError, match="token_healing=True"):
        decodelab.generate(model, IDS)
    assert_same(model, IDS, token_healing=False)


def test_the_settings_that_gemma_and_marian_ship_with_are_honoured():
    model = tiny("gemma2")
    model.generation_config.update(renormalize_logits=True, cache_implementation="hybrid")
    given = {"return_dict_in_generate": True, "output_scores": True, "suppress_tokens": [1, 2, 3, 4, 5]}
    assert_same(model, IDS, num_beams=3, max_new_tokens=5, **given)


def test_a_second_call_finds_the_first_ones_prompt():
    model, ids = tiny(), IDS.new_ones(1, 40)
    for _ in range(2):
        decodelab.generate(model, ids, max_new_tokens=1)
    assert decodelab.hf.drop_in.engine_of(model).stats.prefill_tokens == 39 - 32


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"num_beam": 2}, TypeError, "'num_beam'.*did you mean num_beams"),
        ({"num_beams": 0}, ValueError, "num_beams"),
        ({"num_return_sequences": 2}, ValueError, "num_return_sequences"),
        ({"guidance_scale": "2"}, TypeError, "guidance_scale"),
        ({"guidance_scale": 2, "negative_prompt_ids": IDS[:2]}, ValueError, "negative_prompt_ids has 2 rows"),
        ({"guidance_scale": 2, "negative_prompt_ids": IDS + VOCAB}, ValueError, "negative_prompt_ids holds 26"),
        ({"exponential_decay_length_penalty": 2, "eos_token_id": 2}, TypeError, "must be a pair"),
        ({"exponential_decay_length_penalty": (2, 1.5)}, ValueError, "needs an eos_token_id"),
        ({"forced_eos_token_id": [2, VOCAB]}, ValueError, "forced_eos_token_id"),
        ({"do_sample": True, "top_h": 2}, ValueError, "top_h"),
        ({"decoder_input_ids": IDS}, ValueError, "decoder_input_ids is for encoder-decoders"),
        ({"stop_strings": "a"}, ValueError, "tokenizer="),
        ({"streamer": print, "num_beams": 2}, ValueError, "streamer"),
        ({"do_sample": True, "top_p": 2}, ValueError, "top_p"),
        ({"max_time": -1}, ValueError, "max_time"),
        ({"logits_processor": [3]}, TypeError, "logits_processor"),
        ({"position_ids": IDS}, ValueError, "position_ids"),
        ({"max_length": 5}, ValueError, "max_length=5 leaves no room"),
        ({"max_new_tokens": 254}, ValueError, "row 0.*context of 256"),
        ({"attention_mask": MASK.flip(1)}, ValueError, "row 0 of input_ids ends in padding"),
        ({"attention_mask": MASK * 0}, ValueError, "row 0.*empty"),
        ({"attention_mask": MASK[:2]}, ValueError, "attention_mask must"),
        ({"input_ids": IDS + VOCAB}, ValueError, "outside the vocabulary"),
        ({"input_ids": IDS[0]}, ValueError, r"\[batch, length\]"),
        ({"input_ids": [[1]]}, TypeError, "tensor of integers"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(kwargs, error, message):
    with pytest.raises(error, match=message):
        decodelab.generate(shared(), **{"input_ids": IDS, **kwargs})


def test_a_patch_to_how_hf_prepares_each_step_is_refused_by_name():
    model = tiny()
    prepare = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = lambda *args, **kwargs: prepare(*args, **kwargs) | {"position_ids": None}
    with pytest.raises(ValueError, match="its prepare_inputs_for_generation is not transformers' own"):
        decodelab.generate(model, IDS)


def test_one_engine_serves_a_model_and_goes_with_it():
    model = tiny()
    decodelab.generate(model, IDS)
    engine = weakref.ref(drop_in.engine_of(model))
    random_state = torch.get_rng_state()
    assert not decodelab.generate(model, IDS, num_beams=2).is_inference()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert drop_in.engine_of(model) is engine()
    del model
    gc.collect()
    assert engine() is None


def test_the_manual_lists_every_argument(pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "generate.md").read_text(encoding="utf-8")
    names = *hf_settings.HONOURED, *hf_settings.WITHOUT_EFFECT, *hf_settings.REFUSED
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("way", ["assistant_model", "prompt_lookup_num_tokens"])
def test_a_draft_gives_hfs_greedy_tokens_at_any_batch_size(way):
    model, settings = (
        shared(),
        {"attention_mask": MASK, "max_new_tokens": 30, "eos_token_id": 2, "no_repeat_ngram_size": 6},
    )
    draft = {way: shared() if way == "assistant_model" else 3}
    expected = model.generate(IDS, **settings)
    for run in (partial(decodelab.generate, model), partial(model.generate, custom_generate=decodelab.generate)):
        torch.testing.assert_close(run(IDS, **settings, **draft), expected)
        assert drop_in.engine_of(model).stats.rows > 2 * drop_in.engine_of(model).stats.steps
    assert_same(model, IDS[1:2], max_new_tokens=12, **draft)
    assert decodelab.generate(model, IDS, do_sample=True, num_return_sequences=2, max_new_tokens=3, **draft).shape == (
        6,
        8,
    )


def test_the_assistants_own_settings_give_the_drafts_length():
    model, assistant = tiny(), tiny()
    assistant.generation_config.num_assistant_tokens = 9
    heuristic = {"num_assistant_tokens_schedule": "heuristic"}  # depths of 2, 4, 8 and 9
    for given, steps in ({}, 3), ({"num_assistant_tokens": 1}, 11), (heuristic, 5):
        decodelab.generate(model, IDS[1:2], assistant_model=assistant, max_new_tokens=21, **given)
        assert drop_in.engine_of(model).stats.steps - (DEVICE.type == "cuda") == steps


def test_the_longest_match_is_the_callers():
    """After 1, 2 the prompt has 3, 4, 5; after its latest 2 alone, something else."""
    ids = torch.tensor([[1, 2, 3, 4, 5, 6, 2, 7, 7, 1]], device=DEVICE)
    model = scripted_model([0] * 9 + [2, 3, 4, 5])
    for longest, steps in (2, 2), (1, 3):
        decodelab.generate(model, ids, prompt_lookup_num_tokens=3, max_matching_ngram_size=longest, max_new_tokens=4)
        assert drop_in.engine_of(model).stats.steps - (DEVICE.type == "cuda") == steps


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_matching_ngram_size": 65}, "max_matching_ngram_size must be an integer from 1 to 64"),
        ({"num_beams": 2}, "prompt_lookup_num_tokens cannot be used with beam search"),
        ({"assistant_model": shared()}, "not both"),
        ({"guidance_scale": 2}, "guidance_scale"),
        ({"return_dict_in_generate": True, "output_scores": True}, "output_scores"),
    ],
)
def test_what_does_not_go_with_a_draft_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        decodelab.generate(shared(), IDS, prompt_lookup_num_tokens=3, **settings)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", SEQ2SEQ)
def test_encoder_decoders_get_hfs_shapes_padding_and_scores(family, beams):
    model, ids = shared(family), torch.tensor([[3, 4, 0, 0, 0], [1, 2, 3, 4, 5]], device=DEVICE)
    settings = {"attention_mask": (ids != 0).long(), "max_length": 9, "min_length": 3, "eos_token_id": [2, 6, 9]}
    settings |= {"num_beams": beams, "num_return_sequences": beams, "pad_token_id": 0, "forced_bos_token_id": 5}
    assert_same(model, ids, **settings, return_dict_in_generate=True, output_scores=True, decoder_start_token_id=3)
    assert_same(model, ids, max_new_tokens=4, num_beams=beams, pad_token_id=0)  # without a mask, all ids count
    ours = model.generate(ids, **settings, custom_generate=decodelab.generate)
    torch.testing.assert_close(ours, model.generate(ids, **settings))
