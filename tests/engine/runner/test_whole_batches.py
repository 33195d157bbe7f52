"""Through the drop-in, hooks and patches see HF's own passes: the whole padded batch, in HF's row order."""

import functools

import pytest
import torch

import decodelab
from decodelab.engine.models.hidden_states import decoder_layers
from tests.models import DEVICE, SEQ2SEQ, tiny

IDS = torch.tensor([[0, 0, 0, 4, 1, 5], [9, 2, 6, 5, 7, 8], [0, 0, 0, 0, 0, 7], [0, 8, 9, 7, 9, 2], [0, 0, 6, 6, 2, 1]])
ENDS = {"max_new_tokens": 9, "eos_token_id": [3, 12, 13], "pad_token_id": 0}
SEARCHES = {
    "greedy": {},
    "beams": {"num_beams": 3, "num_return_sequences": 2, "early_stopping": True},
    "samples": {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
}


def inputs(family="llama"):
    ids = (IDS.flip(1) if family in SEQ2SEQ else IDS).to(DEVICE)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), **ENDS}


def by_row_and_call(shapes, states):
    """It tells rows and calls apart."""
    shapes.append(states.shape)
    angles = torch.arange(len(states))[:, None] + torch.arange(states.shape[-1]) * (len(shapes) + 0.5)
    states = states.clone()
    states[:, -1] += 3 * angles.sin().to(DEVICE)
    return states


def assert_same_passes(model, shapes, **arguments):
    seen = []
    for generate in (model.generate, *[functools.partial(decodelab.generate, model)] * 2):
        for own in shapes:
            own.clear()
        seen.append((generate(**arguments).tolist(), [list(own) for own in shapes]))
    assert seen[1] == seen[2] == seen[0]


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "t5", "bart"])
def test_a_hook_sees_hfs_passes(family, search, pace):
    model, shapes = tiny(family), []
    parts = [decoder_layers(model)[0], model.get_output_embeddings()]
    if family in SEQ2SEQ:
        parts.append(next(part for part in model.get_encoder().modules() if isinstance(part, torch.nn.ModuleList))[0])
    for part in parts:
        shapes.append(own := [])

        def hook(_, __, output, own=own):
            is_tuple = isinstance(output, tuple)
            return (by_row_and_call(own, output[0]), *output[1:]) if is_tuple else by_row_and_call(own, output)

        part.register_forward_hook(hook)
    assert_same_passes(model, shapes, **inputs(family), **SEARCHES[search])


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("path", ["model.layers.0.mlp", "model.norm"])
def test_a_patch_sees_hfs_passes(path, search, pace):
    model, shapes = tiny(), []
    forward = model.get_submodule(path).forward
    model.get_submodule(path).forward = lambda x: by_row_and_call(shapes, forward(x))
    decodelab.engine_of(model)  # which probes the model
    assert_same_passes(model, [shapes], **inputs(), **SEARCHES[search])


def test_a_hook_that_takes_itself_off_steers_the_prompts_alone(pace):
    model, outputs = tiny(), []
    for generate in (model.generate, functools.partial(decodelab.generate, model)):
        handles = []

        def hook(_, __, states, handles=handles):
            handles.pop().remove()
            return by_row_and_call([], states)

        handles.append(model.model.layers[0].register_forward_hook(hook))
        outputs.append(generate(**inputs()).tolist())
    assert outputs[1] == outputs[0] != model.generate(**inputs()).tolist()


def test_a_batch_shares_no_pass_with_another_call(pace):
    model, shapes = tiny(), []
    model.model.norm.register_forward_hook(lambda _, __, states: shapes.append(states.shape))
    model.generate(**inputs())
    expected, events = list(shapes), decodelab.engine_of(model).stream([[1, 2]], decodelab.Greedy(), max_new_tokens=30)
    next(events)
    shapes.clear()
    decodelab.generate(model, **inputs())
    assert shapes == expected
    assert not list(events)[-1].result.error
