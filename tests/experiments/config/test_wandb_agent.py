import json

import pytest
from hydra import compose, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from decodelab.experiments.config.errors import UsageError
from decodelab.experiments.config.overrides import spell
from decodelab.experiments.config.wandb_agent import expand

TEXTS = st.lists(st.sampled_from([*"\\\"'${}[],:= \n#~.-_ae1你", "${", "null", "True", "inf"]), max_size=6).map("".join)
VALUES = st.recursive(
    TEXTS | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "_target_"]), inner),
    max_leaves=4,
)


@settings(max_examples=300)
@given(VALUES)
@example("\\${x}\\")
@example("007")
def test_a_spelt_value_is_read_back_with_its_content_and_type(value):
    override = OverridesParser.create().parse_override(f"key={spell(value)}")
    assert not override.is_sweep_override()
    assert repr(OmegaConf.to_container(OmegaConf.create({"key": override.value()}), resolve=True)["key"]) == repr(value)


def test_values_reach_the_config_as_the_agents_own_code_spells_them(monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    agent = pytest.importorskip("wandb.sdk.launch.sweeps.utils")
    values = ["two words", "Hello, world", "a=b", "###", "你好", "None", "${seed}", None, True, 1e-5, ["a, b", "\n"]]
    parameters = {f"+mine.k{index}": value for index, value in enumerate(values)}
    parameters |= {"decoding": "sampling", "generation": {"max_new_tokens": 5, "stop_strings": ["###"]}}
    arguments = agent.create_sweep_command_args({"args": {key: {"value": v} for key, v in parameters.items()}})
    with initialize_config_module("decodelab.conf", version_base="1.3"):
        config = compose("config", expand(["seed=3", *arguments["args_json"]]))
    assert json.dumps(list(OmegaConf.to_container(config.mine, resolve=True).values())) == json.dumps(values)
    assert (config.seed, config.decoding._target_) == (3, "decodelab.Sampling")
    assert (config.generation.max_new_tokens, config.generation.stop_strings) == (5, ["###"])


def test_an_argument_that_is_not_json_is_refused():
    with pytest.raises(UsageError, match="JSON object"):
        expand(["{'seed': 1}"])
