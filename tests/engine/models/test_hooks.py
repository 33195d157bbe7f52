"""A hook or a patch steers each prompt as it would under HF, and costs the rest of the model nothing."""

import copy
import random

import pytest
import torch
from torch.nn.utils import prune

import decodelab
from decodelab import BeamHF, ContrastiveSearch, DoLa, Engine, Greedy, Request, Sampling, Speculative
from decodelab.engine.fusion.modules import FusedAttention, FusedLayer, FusedMLP
from decodelab.engine.models.attention import ForwardContext
from decodelab.engine.models.hidden_states import decoder_layers
from decodelab.kernels import backend
from tests.models import DEVICE, SEQ2SEQ, VOCAB, blurred, tiny
from tests.references import assert_matches, assert_right, assert_same, close, right_outputs

_rng = random.Random(0)
PROMPTS = [[_rng.randrange(VOCAB) for _ in range(length)] for length in (9, 1, 4, 17, 2, 8, 5, 12)]
REQUESTS = [
    Request(prompt, BeamHF(3) if place % 2 else Greedy(), max_new_tokens=7, eos_token_id=[3])
    for place, prompt in enumerate(PROMPTS)
]


def vector(states):
    return 2 * torch.arange(states.shape[-1], device=states.device).mul(1.7).sin()


def last_position(states):
    states[:, -1] += vector(states)


def prompt_only(states):
    return states + vector(states) * torch.linspace(0, 2, states.shape[1], device=states.device)[:, None]


def every_token(states):
    return states + vector(states)


def steer(module, change):
    def hook(_, __, output):
        if not isinstance(output, tuple):
            return change(output)
        changed = change(output[0])
        return None if changed is None else (changed, *output[1:])

    return module.register_forward_hook(hook)


SITES = {"layer": "model.layers.0", "mlp": "model.layers.0.mlp", "attention": "model.layers.1.self_attn"}
SITES |= {"head": "lm_head"}


def assert_all_right(engine, requests=REQUESTS):
    results = engine.generate(requests)
    for request, result in zip(requests, results, strict=True):
        assert_right(engine.model, request, result)
    return [result.outputs[0].token_ids for result in results]


@pytest.fixture(scope="module")
def unsteered():
    return [right_outputs(tiny(), request)[0][0] for request in REQUESTS]


@pytest.mark.parametrize("change", [last_position, prompt_only, every_token])
@pytest.mark.parametrize("site", SITES)
def test_a_hook_steers_as_in_hf_also_under_preemption(site, change, pace, all_are_preempted, unsteered):
    model = tiny()
    steer(model.get_submodule(SITES[site]), change)
    expected = [right_outputs(model, request) for request in REQUESTS]
    # The head gets one position, so a hook cannot tell a prompt there.
    assert ([outputs[0][0] for outputs in expected] == unsteered) == ((site, change) == ("head", prompt_only))
    engine = Engine(model, block_size=4, chunk_size=5)
    for preempted in (False, True):
        if preempted:
            all_are_preempted()
        for result, outputs in zip(engine.generate(REQUESTS), expected, strict=True):
            assert_matches(result, outputs)
        assert bool(engine.stats.preemptions) == preempted


@pytest.mark.parametrize("settings", [{}, {"chunk_size": 1}, {"cache_tokens": 48, "block_size": 4}])
def test_steering_the_last_position_gives_hfs_tokens_in_any_batch_chunking_or_pool(settings, unsteered):
    model, requests = tiny(), [Request(prompt, Greedy(), max_new_tokens=7) for prompt in PROMPTS]
    steer(model.model.layers[0], last_position)
    engine = Engine(model, **settings)
    assert assert_all_right(engine, requests) == [assert_all_right(engine, [one])[0] for one in requests]


@pytest.mark.parametrize("kind", ["hook", "patch"])
def test_the_shapes_are_each_prompt_alone_and_then_rows(kind, pace):
    model, seen = tiny(), {"model.layers.1.mlp": [], "lm_head": []}
    for path, shapes in seen.items():
        part = model.get_submodule(path)
        if kind == "hook":
            part.register_forward_pre_hook(lambda _, args, shapes=shapes: shapes.append(args[0].shape))
        else:
            part.forward = lambda x, shapes=shapes, forward=part.forward: shapes.append(x.shape) or forward(x)
    Engine(model, chunk_size=4).generate([PROMPTS[0], PROMPTS[0], PROMPTS[3]], Sampling(n=3), max_new_tokens=4, seed=0)
    mlp, head = (shapes[-6:] if kind == "patch" else shapes for shapes in seen.values())  # a patch sees the probe too
    assert mlp == [(1, 9, 32), (1, 9, 32), (1, 17, 32), *[(9, 1, 32)] * 3]
    assert head == [*[(1, 1, 32)] * 3, *[(9, 1, 32)] * 3]


FAMILIES = ["gpt2", "gemma3_text", "mistral", "opt", "qwen3_moe", "deepseek_v32", "gpt_oss", *SEQ2SEQ]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_model_shows_its_hooks_whole_prompts(family, pace, all_are_preempted, monkeypatch):
    if family in ("qwen3_moe", "gpt_oss") and pace == "ahead":
        pytest.skip("its experts cannot be captured")
    model = tiny(family)
    for stack in {model.get_decoder(), model.get_encoder() if family in SEQ2SEQ else model.get_decoder()}:
        layers = next(part for part in stack.modules() if isinstance(part, torch.nn.ModuleList))
        steer(layers[0], prompt_only)
        steer(layers[0], last_position)
    all_are_preempted()
    assert_all_right(Engine(model, block_size=4, chunk_size=5), REQUESTS[:4])


def test_a_prompt_may_be_longer_than_its_sliding_pool(pace):
    model = tiny("mistral")
    steer(model.model.layers[0], prompt_only)
    assert_all_right(
        Engine(model, block_size=4, cache_tokens=32), [Request(PROMPTS[3] * 5, Greedy(), max_new_tokens=9)]
    )


def test_a_hook_whose_tensors_are_not_by_token_sees_no_padding(pace):
    model = tiny("gemma3_text")
    norm = model.model.layers[0].self_attn.q_norm  # it gets [batch, heads, length, dim]
    norm.register_forward_hook(lambda _, __, q: torch.cat([q[:, :, :-1], -q[:, :, -1:]], 2))
    engine = Engine(model)
    assert_all_right(engine, REQUESTS[:5])
    assert engine._core.runner.model.slow_paths == ["hooks on model.layers.0.self_attn.q_norm: no graphs"]


def in_place_before_a_norm(model):
    """This also reaches the residual stream."""
    model.model.layers[0].post_attention_layernorm.register_forward_pre_hook(lambda _, args: last_position(args[0]))


def returned_before_a_norm(model):
    model.model.layers[0].post_attention_layernorm.register_forward_pre_hook(lambda _, args: prompt_only(args[0]))


def keyword_arguments(model):
    def hook(_, args, kwargs):
        return args, kwargs | {"hidden_states": prompt_only(kwargs["hidden_states"])}

    model.model.layers[0].self_attn.register_forward_pre_hook(hook, with_kwargs=True)


def skipped_layer(model):
    model.model.layers[0].register_forward_hook(lambda _, args, output: args[0])


def one_layer_to_the_next(model):
    kept = []
    model.model.layers[0].register_forward_hook(lambda _, __, output: kept.append(output))
    model.model.norm.register_forward_pre_hook(lambda _, args: args[0] - kept.pop().mean(1, keepdim=True))


def asking_the_host(model):
    steer(model.model.layers[0], lambda states: states * (1 + (states.shape[1] > 1 and states.max().item() > 0)))


def around_the_decoder(model):
    model.model.register_forward_hook(lambda _, __, output: last_position(output.last_hidden_state))


def on_a_projection(model):
    steer(model.model.layers[0].self_attn.v_proj, prompt_only)


def on_the_embedding(model):
    steer(model.model.embed_tokens, prompt_only)


def everywhere(model):
    for layer in model.model.layers:
        for part in (layer, layer.mlp, layer.self_attn):
            steer(part, last_position)


EDITS = [in_place_before_a_norm, returned_before_a_norm, keyword_arguments, skipped_layer, one_layer_to_the_next]
EDITS += [asking_the_host, around_the_decoder, on_a_projection, on_the_embedding, everywhere]


@pytest.mark.parametrize("edit", EDITS)
def test_a_hook_has_all_the_effects_that_it_has_in_hf(edit, pace, unsteered):
    model = tiny()
    edit(model)
    assert assert_all_right(Engine(model), REQUESTS[:5]) != unsteered[:5]


def test_every_hook_of_a_pass_runs_also_for_recomputed_tokens(pace, all_are_preempted):
    model, queue = tiny(), []
    model.model.layers[1].register_forward_pre_hook(lambda _, args: queue.append(args[0]))
    model.model.norm.register_forward_hook(lambda _, __, output: output - queue.pop(0))
    all_are_preempted()
    assert_all_right(Engine(model, block_size=4), REQUESTS[:4])


def test_a_streams_reader_acts_before_a_hook_sees_the_next_step(pace):
    model, calls = tiny(), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(None))
    events = Engine(model).stream(PROMPTS[:1], Greedy(), max_new_tokens=5)
    assert [len(calls) for event in events if event.token_ids] == [1, 2, 3, 4, 5]


def test_a_hook_may_return_another_dtype(pace, caplog):
    model = tiny()
    model.lm_head.register_forward_hook(lambda _, __, logits: every_token(logits).double())
    assert_all_right(Engine(model), REQUESTS[:5])
    assert ("a hook returns values of other types" in caplog.text) == (pace == "ahead")


def test_what_a_hook_keeps_stays_as_it_was(pace):
    model, kept = tiny(), []
    model.model.layers[0].register_forward_hook(lambda _, args, output: kept.append((args[0], output)))
    model.generate(torch.tensor(PROMPTS[:1], device=DEVICE), max_new_tokens=6)
    Engine(model).generate(PROMPTS[:1], Greedy(), max_new_tokens=6)
    torch.testing.assert_close(kept[6:], kept[:6], atol=1e-4, rtol=1e-4)


@pytest.fixture
def steered():
    model = tiny()
    steer(model.model.layers[0], prompt_only)
    steer(model.model.layers[1].mlp, last_position)
    return model


def test_given_tokens_come_as_rows(steered, pace):
    given = [5, 1, 7, 7, 2, 9, 4, 0]
    for prompt, result in zip(PROMPTS[:3], Engine(steered).score(PROMPTS[:3], [given] * 3), strict=True):
        forced = steered.generate(
            torch.tensor([prompt], device=DEVICE),
            max_new_tokens=len(given),
            prefix_allowed_tokens_fn=lambda _, ids, prompt=prompt: [given[len(ids) - len(prompt)]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        logprobs = torch.cat(forced.logits).log_softmax(1)[range(len(given)), given]
        assert result.outputs[0].token_logprobs == close(logprobs.tolist())


def test_drafted_tokens_come_as_rows(steered, pace):
    engine, requests = Engine(steered), [Request(prompt, max_new_tokens=9) for prompt in PROMPTS[:4]]
    expected = [right_outputs(steered, Request(prompt, Greedy(), max_new_tokens=9)) for prompt in PROMPTS[:4]]
    steps = []
    for draft in (blurred(steered), copy.deepcopy(steered)):
        for result, outputs in zip(engine.generate(requests, Speculative(draft, 3)), expected, strict=True):
            assert_matches(result, outputs)
        steps.append(engine.stats.steps)
    assert steps[1] <= 4  # a draft with the same hooks is always right


@pytest.mark.parametrize("strategy", [DoLa([0]), ContrastiveSearch()])
def test_a_strategy_reads_the_hidden_states_of_a_whole_prompt(strategy, pace):
    model = tiny()
    steer(model.model.layers[0], every_token)
    steer(model.lm_head, every_token)
    engines = Engine(model), Engine(model, backend="reference")
    assert_same(*(engine.generate(PROMPTS[:4], strategy, max_new_tokens=5) for engine in engines))


def test_a_range_holds_the_keys_that_were_generated_with(steered):
    engine, prompt = Engine(steered, block_size=4), PROMPTS[0]
    engine.generate([prompt], Greedy(), max_new_tokens=5, keep_cache=True)
    theirs = steered.generate(torch.tensor([prompt], device=DEVICE), max_new_tokens=6, return_dict_in_generate=True)
    with engine.block_range("0") as blocks:
        ours = torch.cat(list(blocks[None]), 2)[1, 0, :12]
    cache = theirs.get("cache") or theirs["past_key_values"]
    torch.testing.assert_close(ours, cache.layers[1].keys[0].transpose(0, 1)[:12], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("site", "fused"),
    [
        ("model.layers.0", [FusedLayer, FusedLayer]),
        ("lm_head", [FusedLayer, FusedLayer]),
        ("model.layers.0.mlp", [FusedAttention, FusedMLP, FusedLayer]),
        ("model.layers.1.mlp.up_proj", [FusedLayer, FusedAttention]),
    ],
)
def test_the_rest_of_a_hooked_model_stays_fused(site, fused):
    model = tiny()
    steer(model.get_submodule(site), every_token)
    ours = Engine(model)._core.runner.model
    assert [
        type(part) for part in ours._row_model.module.modules() if type(part) in (FusedLayer, FusedAttention, FusedMLP)
    ] == fused
    assert ours.slow_paths == [f"hooks on {site}: run between graphs"]


@pytest.mark.parametrize("pace", ["ahead"], indirect=True)
def test_later_calls_replay_the_graphs_with_whatever_hook_is_there_now(pace, monkeypatch):
    model = tiny()
    engine = Engine(model)
    requests = [Request(prompt, Greedy(), max_new_tokens=5) for prompt in PROMPTS]
    with steer(model.model.layers[0], every_token):
        for _ in range(2):  # the first one grows the pool
            before = assert_all_right(engine, requests)
    monkeypatch.setattr(ForwardContext, "attend", lambda *_, **__: pytest.fail("a layer ran outside its graph"))
    with steer(model.model.layers[0], prompt_only):
        seconds = engine._core.runner.model.user_seconds
        assert assert_all_right(engine, requests) != before
        assert engine._core.runner.model.user_seconds > seconds > 0


@pytest.mark.parametrize("hooked_before", [False, True])
def test_a_hook_counts_from_the_step_after_it_is_put_on_until_it_is_taken_off(hooked_before, pace):
    model, handles = tiny(), []
    if hooked_before:
        steer(model.model.layers[1], prompt_only)

    def processor(ids, scores):
        if ids.shape[1] == 11:
            handles.append(steer(model.model.layers[0].mlp, lambda states: -9 * states))
        if ids.shape[1] == 15:
            handles.pop().remove()
        return scores

    request = Request(PROMPTS[0], Greedy(), max_new_tokens=10, logits_processor=[processor])
    plain = right_outputs(model, Request(PROMPTS[0], Greedy(), max_new_tokens=10))
    assert assert_all_right(Engine(model), [request]) != [plain[0][0]]


def test_a_prompt_that_waits_while_a_hook_is_put_on_is_shown_whole(pace):
    model, requests = tiny(), [Request(PROMPTS[3][::way], Greedy(), max_new_tokens=9) for way in (1, -1)]
    events = Engine(model, block_size=4, cache_tokens=32).stream(requests)
    next(events)
    steer(model.model.layers[0], prompt_only)
    assert_right(model, requests[1], list(events)[-1].result)


def test_a_hook_may_register_another(pace):
    model, calls, request = tiny(), [], Request(PROMPTS[0], Greedy(), max_new_tokens=10)

    def hook(*_):
        calls.append(len(calls) == 2 and steer(model.model.layers[0].mlp, lambda states: -9 * states))

    model.model.norm.register_forward_hook(hook)
    expected = right_outputs(model, request)
    calls[2].remove()
    calls.clear()
    assert_matches(Engine(model).generate(request)[0], expected)


@pytest.mark.parametrize(("family", "path"), [("llama", "model.layers.0.self_attn"), ("gpt2", "transformer.h.0.attn")])
def test_a_pre_hook_may_set_its_modules_attributes(family, path, pace):
    model = tiny(family)
    engine, scales = Engine(model), [0.1, 2.0]
    model.get_submodule(path).register_forward_pre_hook(
        lambda module, _, given: setattr(module, "scaling", scales[len(given["position_ids"][0]) > 1]), with_kwargs=True
    )
    requests = [request for request in REQUESTS if len(request.prompt) > 1]
    for request, result in zip(requests, engine.generate(requests), strict=True):
        assert_right(model, request, result)


@pytest.mark.parametrize("backend", ["paged", "reference"])
def test_a_pruned_weight_may_be_trained_between_calls(backend, pace):
    model = tiny()
    engine, layer = (
        Engine(model, backend=backend),
        prune.l1_unstructured(model.model.layers[1].mlp.up_proj, "weight", 9),
    )
    before = assert_all_right(engine, REQUESTS[:3])
    layer.weight_orig.data *= -2
    assert assert_all_right(engine, REQUESTS[:3]) != before


def test_a_hook_on_the_whole_model_gets_that_model_through_the_drop_in():
    model, seen = tiny(), set()
    model.register_forward_hook(lambda module, *_: seen.add(module))
    decodelab.generate(model, torch.tensor(PROMPTS[:1], device=DEVICE), max_new_tokens=2)
    assert seen == {model}


class Steered(torch.nn.Module):
    """A wrapper, as steering libraries make them."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.change = inner, prompt_only

    def forward(self, *args, **kwargs):
        self.latest = self.inner(*args, **kwargs)
        return self.change(self.latest)


def wrapped(layers):
    layers[1] = Steered(layers[1])


def patched(layers):
    forward = layers[1].forward
    layers[1].forward = lambda *args, **kwargs: prompt_only(forward(*args, **kwargs))


def patched_and_hooked_within(layers):
    patched(layers)
    steer(layers[1].self_attn.q_proj, last_position)


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("qwen3", wrapped),
        ("llama", patched_and_hooked_within),
        ("gpt2", patched),
        ("gemma2", patched),
        ("opt", patched),
    ],
)
def test_only_a_custom_layer_leaves_the_fused_layers_and_the_graphs(family, edit, pace, monkeypatch):
    model = tiny(family, num_hidden_layers=3, **{"layer_types": None} if family == "gemma2" else {})
    edit(decoder_layers(model))
    engine, attend, calls = Engine(model), ForwardContext.attend, set()
    for _ in range(2):  # the first one grows the pool
        assert_all_right(engine, REQUESTS[:5])
    monkeypatch.setattr(ForwardContext, "attend", lambda one, *a, **k: calls.add(one.calls) or attend(one, *a, **k))
    assert_all_right(engine, REQUESTS[:5])
    assert calls == ({1} if pace == "ahead" else {0, 1, 2})
    ours = engine._core.runner.model
    assert sum(type(part) is FusedLayer for part in ours._row_model.module.modules()) == 2 * (
        family in ("qwen3", "llama", "gemma2")
    )
    assert ours.slow_paths[0].endswith("its layer runs unfused between graphs")


def test_a_custom_layer_reads_what_is_set_on_it_between_calls(pace):
    model = tiny(num_hidden_layers=3)
    wrapped(model.model.layers)
    engine, layer = Engine(model), model.model.layers[1]
    layer.settings = [1]
    layer.change = lambda states: states * layer.settings[0]
    before, layer.settings = assert_all_right(engine, REQUESTS[:3]), [-1]
    assert assert_all_right(engine, REQUESTS[:3]) != before


@pytest.mark.parametrize("places", [[1], [0, 1, 2]])
def test_a_custom_module_shares_its_attributes_with_the_caller_and_the_hooks(places, pace):
    model = tiny(num_hidden_layers=3)
    layers = model.model.layers
    for place in places:
        layers[place] = Steered(layers[place])
    layers[0].register_forward_hook(lambda _, __, early: setattr(layers[1], "change", lambda states: states - early))
    request = Request(PROMPTS[0], Greedy(), max_new_tokens=6)
    (result,), ours = Engine(model).generate(request), layers[1].latest
    assert not ours.is_inference()
    assert_right(model, request, result)
    torch.testing.assert_close(ours, layers[1].latest, atol=1e-4, rtol=1e-4)


def test_an_attribute_that_a_patch_has_set_may_be_set_back():
    model, seen = tiny(), []
    mlp, forward = model.model.layers[0].mlp, model.model.layers[0].mlp.forward

    def patch(states):
        seen.append(mlp.latest)
        mlp.latest = states
        return forward(states)

    mlp.forward, mlp.latest = patch, None
    engine = Engine(model)
    for _ in range(3):
        mlp.latest = None
        engine.generate(PROMPTS[:1], Greedy(), max_new_tokens=1)
        assert seen[-1] is None


def test_a_patch_that_skips_its_attention_now_and_then_is_refused():
    model = tiny()
    forward = model.model.layers[0].forward
    model.model.layers[0].forward = lambda x, **given: x if x.shape[1] > 1 else forward(x, **given)
    with pytest.raises(ValueError, match="a patched LlamaDecoderLayer called its paged attention 0 times"):
        Engine(model).generate(REQUESTS)


def test_tritons_kernels_serve_whole_prompts(triton, all_are_preempted, monkeypatch):
    monkeypatch.setattr(backend, "choose", lambda device: triton)
    model = tiny("gemma2")
    steer(model.model.layers[0], prompt_only)
    patched(model.model.layers)
    requests = [Request(PROMPTS[0], BeamHF(2), max_new_tokens=4), Request(PROMPTS[1], Greedy(), max_new_tokens=4)]
    all_are_preempted()
    assert_all_right(Engine(model, block_size=4), requests)
