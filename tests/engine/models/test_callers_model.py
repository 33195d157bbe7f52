"""The caller's model stays theirs, whatever they have wrapped it in."""

import copy
import functools
import gc
import pickle
import weakref

import accelerate
import pytest
import safetensors.torch
import torch
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module
from huggingface_hub import save_torch_model
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import decodelab
from decodelab import BeamHF, Engine, Request
from tests.models import DEVICE, tiny
from tests.references import assert_right

REQUEST = Request([3, 1, 4, 1, 5, 9, 2, 6, 5], BeamHF(3), max_new_tokens=6)


@pytest.fixture
def accelerator(own_accelerate_state):
    return accelerate.Accelerator(mixed_precision="bf16")


def decode(model):
    return decodelab.generate(model, torch.tensor([REQUEST.prompt], device=DEVICE), max_new_tokens=6)


SAVERS = {
    "save_state": lambda accelerator, model, folder: accelerator.save_state(folder),
    "save_model": lambda accelerator, model, folder: accelerator.save_model(model, folder),
    "safetensors": lambda _, model, folder: safetensors.torch.save_model(model, str(folder / "model.safetensors")),
    "hub": lambda _, model, folder: save_torch_model(model, folder),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_every_saver_writes_every_weight_after_a_call(saver, accelerator, tmp_path):
    model = tiny("qwen2")
    decode(model)
    SAVERS[saver](accelerator, accelerator.prepare(model), tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors", device=str(DEVICE))
    torch.testing.assert_close(saved, tiny("qwen2").state_dict(), atol=0, rtol=0)


def test_a_flat_buffer_and_a_state_dict_from_before_the_call_hold_the_live_weights():
    model = tiny("qwen2")
    flat = parameters_to_vector(model.parameters()).detach()
    vector_to_parameters(flat, model.parameters())
    state, engine = model.state_dict(), Engine(model)
    engine.generate(REQUEST)

    flat.copy_(parameters_to_vector(tiny("qwen2", seed=1).parameters()).detach())
    assert_right(tiny("qwen2", seed=1), REQUEST, engine.generate(REQUEST)[0])
    assert {name: weight.data_ptr() for name, weight in model.state_dict().items()} == {
        name: weight.data_ptr() for name, weight in state.items()
    }


def test_shared_memory_stays_shared():
    model = tiny().cpu().share_memory()
    Engine(model).generate(REQUEST)
    assert all(parameter.is_shared() for parameter in model.parameters())


def dispatched(model):
    return accelerate.dispatch_model(model, {"": DEVICE}, force_hooks=True)


def hooked_layers(model):
    for module in model.modules():
        add_hook_to_module(module, AlignDevicesHook(DEVICE))
    return model


def compiled_forward(model):
    model.forward = torch.compile(model.forward)
    return model


def compiled_layers(model):
    model.model.layers[0] = torch.compile(model.model.layers[0])
    model.model.layers[1].compile()
    return model


def restored_forward(model):
    attention = model.model.layers[0].self_attn
    attention.forward = attention.forward
    return model


WRAPPERS = [dispatched, hooked_layers, torch.compile, compiled_forward, compiled_layers, restored_forward]


def assert_runs_as_the_bare_model(model):
    engine = Engine(model, block_size=4)
    for reused in (0, 8):
        (result,) = engine.generate(REQUEST)
        assert_right(tiny(), REQUEST, result)
        assert result.stats.cached_tokens == reused
    assert torch.equal(decode(model), decode(tiny()))


@pytest.mark.parametrize("wrap", [*WRAPPERS, torch.nn.DataParallel])
def test_a_wrapper_is_seen_through(wrap):
    assert_runs_as_the_bare_model(wrap(tiny()))


@pytest.mark.parametrize("wrap", [lambda model: model, *WRAPPERS])
def test_a_prepared_model_runs_without_autocast_and_keeps_it_for_training(wrap, accelerator):
    model = accelerator.prepare(wrap(tiny()))
    forward = vars(model)["forward"]
    assert_runs_as_the_bare_model(model)
    assert_right(tiny(), REQUEST, Engine(model, backend="reference").generate(REQUEST)[0])
    assert vars(model)["forward"] is forward


def test_the_drop_in_keeps_no_wrapped_model_alive():
    model = hooked_layers(tiny())
    decode(model)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


@pytest.mark.parametrize(
    "tie",
    [
        lambda model: setattr(model, "generate", functools.partial(decodelab.generate, model)),
        lambda model: setattr(model, "forward", functools.partial(model.forward)),
        lambda model: model.model.norm.register_forward_hook(lambda *_: None if model else 0),
        lambda model: decodelab.generate(model, torch.tensor([[1, 2]], device=DEVICE), assistant_model=model),
    ],
    ids=["generate", "patch", "hook", "its own draft"],
)
def test_the_drop_in_keeps_no_model_alive_that_refers_to_itself(tie):
    model = tiny()
    tie(model)
    decode(model)
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_does_not_share_its_engine(duplicate):
    model = tiny()
    decode(model)
    other = duplicate(model)
    del model
    gc.collect()
    assert_runs_as_the_bare_model(other)


def test_a_model_that_accelerate_has_unwrapped_does_not_pass_for_patched(accelerator):
    assert_runs_as_the_bare_model(accelerator.unwrap_model(accelerator.prepare(tiny()), keep_fp32_wrapper=False))


def test_an_accelerate_hook_of_the_users_own_runs():
    class Negating(ModelHook):
        def post_forward(self, module, output):
            return -output

    model = tiny()
    add_hook_to_module(model.model.layers[1], Negating())
    assert_right(model, REQUEST, Engine(model).generate(REQUEST)[0])


@pytest.mark.parametrize(
    "offload", [accelerate.cpu_offload, lambda *given: accelerate.cpu_offload_with_hook(*given)[0]]
)
def test_offloaded_weights_are_refused_with_the_remedy(offload):
    with pytest.raises(ValueError, match=r"not offloaded\. Load it whole, with device_map="):
        Engine(offload(tiny(), DEVICE))


def test_a_model_that_is_spread_over_devices_is_told_how_to_run():
    model = tiny()
    model.model.layers[1].to("meta")  # as a second GPU would
    with pytest.raises(ValueError, match=r"not on \S+, meta\. Load it whole, .* in 4 bits with .*quantization_config="):
        Engine(model)


class _HubNorm(torch.nn.Module):
    def forward(self, hidden_states):
        return 0.7 * self.weight * torch.nn.functional.rms_norm(hidden_states, hidden_states.shape[-1:])


class _HubRotary(torch.nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return q * cos.unsqueeze(1), k * cos.unsqueeze(1)


@pytest.mark.parametrize(("name", "layer"), [("RMSNorm", _HubNorm), ("rotary_pos_emb", _HubRotary)])
def test_kernels_that_transformers_has_put_into_a_model_run(name, layer):
    """These compute something else than the model's own code, which shows whose has run."""
    kernels, model = pytest.importorskip("kernels"), tiny()
    if not hasattr(kernels, "kernelize"):  # it is our own folder of that name
        pytest.skip("the package kernels is not installed")
    (before,) = Engine(model).generate(REQUEST)
    repository = type("Local", (), {"layer_name": layer.__name__, "load": lambda _: layer})()
    with kernels.use_kernel_mapping({name: {DEVICE.type: repository}}, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device=DEVICE.type)
    engine = Engine(model)
    (result,) = engine.generate(REQUEST)
    assert_right(model, REQUEST, result)
    assert engine.stats.slow_paths
    assert result.outputs[0].logprob != pytest.approx(before.outputs[0].logprob, abs=1e-3)
