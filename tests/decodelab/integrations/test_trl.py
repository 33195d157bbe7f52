"""The real GRPO trainer, on a tiny model."""

import copy
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import decodelab
from decodelab import Engine, Sampling, StochasticBeam
from decodelab.experiments.hf.reference import Rescorer
from decodelab.integrations import trl as integration
from decodelab.integrations.trl import rollout
from tests import media
from tests.models import DEVICE, byte_tokenizer, tiny

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.extended


def letters(completion_ids, **_):
    return [sum(token < 64 for token in ids) / len(ids) for ids in completion_ids]


def untrained():
    return copy.deepcopy(tiny(vocab_size=len(byte_tokenizer()), eos_token_id=0, initializer_range=0.1))


@pytest.fixture
def trainer_with(tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")

    def make(rollout_func, prompts=("ab", "c") * 8, **settings):
        tokenizer = byte_tokenizer()
        tokenizer.pad_token = tokenizer.eos_token
        model = untrained()
        usual = {"per_device_train_batch_size": 16, "num_generations": 8, "max_completion_length": 6, "max_steps": 1}
        quiet = {"report_to": [], "disable_tqdm": True, "logging_steps": 1, "use_cpu": not torch.cuda.is_available()}
        config = trl.GRPOConfig(str(tmp_path), bf16=True, learning_rate=0.02, **usual | quiet | settings)
        data = datasets.Dataset.from_dict({"prompt": list(prompts)})
        return trl.GRPOTrainer(model, letters, config, data, processing_class=tokenizer, rollout_func=rollout_func)

    return make


def test_training_under_mixed_precision_raises_the_reward_and_saves_a_whole_checkpoint(trainer_with, monkeypatch):
    def recorded(engine, **keywords):
        clear(engine, **keywords)
        pools.append(sum(pool.blocks.size for pool in engine._core.runner.cache.pools))

    clear, pools = Engine.clear_cache, []
    monkeypatch.setattr(Engine, "clear_cache", recorded)
    trainer = trainer_with(rollout(), max_steps=10)
    addresses = [weight.data_ptr() for weight in trainer.model.parameters()]
    trainer.train()
    rewards = [row["reward"] for row in trainer.state.log_history if "reward" in row]
    assert sum(rewards[-3:]) / 3 > rewards[0] + 0.2
    assert pools == [0] * 10
    assert addresses == [weight.data_ptr() for weight in trainer.model.parameters()]
    saved = AutoModelForCausalLM.from_pretrained(f"{trainer.args.output_dir}/checkpoint-10").state_dict()
    torch.testing.assert_close(saved, {name: weight.cpu() for name, weight in trainer.model.state_dict().items()})


@decodelab.program
async def with_a_hint(node):
    (node,) = await node.generate(Sampling(), max_new_tokens=2, min_new_tokens=2)
    return await (await node.extend([70, 71])).generate(Sampling())


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        (None, {"temperature": 0.7}),
        (None, {"temperature": 0.7, "top_k": 5, "repetition_penalty": 1.5}),
        (StochasticBeam(8), {}),
        (with_a_hint(), {"temperature": 1.5}),
    ],
    ids=["sampled", "truncated", "search", "program"],
)
def test_the_logprobs_are_the_trainers_and_given_tokens_are_masked(trainer_with, strategy, settings):
    def checked(inputs):
        batch = generate(inputs)
        ids, mask = (torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1) for name in ("ids", "mask"))
        with torch.no_grad():
            theirs = trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, 6)[0]
        batches.append((batch, (theirs - batch["sampling_per_token_logps"]) * batch["completion_mask"]))
        return batch

    chats = [[{"role": "user", "content": text}] for text in "abcd"]
    trainer, batches = trainer_with(rollout(strategy), chats, **settings), []
    generate, trainer._generate_and_score_completions = trainer._generate_and_score_completions, checked
    trainer.train()
    ((batch, differences),) = batches
    assert differences.abs().max() < 0.05
    rescore = Rescorer(untrained().bfloat16())
    for prompt, completion, own in zip(batch["prompt_ids"], batch["completion_ids"], differences, strict=True):
        assert own.abs().max() <= rescore(prompt.tolist(), completion.tolist()).allowed / trainer.args.temperature
    assert len(batch["completion_ids"].unique(dim=0)) > 12
    given = (batch["tool_mask"] == 0) & (batch["completion_mask"] == 1)
    assert batch["completion_ids"][given].tolist() == [70, 71] * 16 * (strategy == with_a_hint())


def test_the_tempered_logprobs_depend_on_the_image_which_is_processed_once_for_its_rollouts(tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    model, processor = media.vision_model("llava"), media.vision_processor("llava")
    settings = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 3, "bf16": False}
    config = trl.GRPOConfig(str(tmp_path), temperature=0.7, use_cpu=DEVICE.type == "cpu", report_to=[], **settings)
    data = datasets.Dataset.from_dict({"prompt": ["unused"] * 2})
    trainer = trl.GRPOTrainer(model, letters, config, data, processing_class=processor)
    del trainer.generation_kwargs["suppress_tokens"]  # with the trainer's ban, both rollouts would take the pass
    first, second = (media.asking("What?", media.picture(seed)) for seed in (0, 1))
    chats = [first, first, second, second]
    monkeypatch.setattr(integration, "_images", images := Mock(wraps=integration._images))
    # Without a truncation the engine says the log-probabilities itself. With one that cuts nothing, a pass does.
    drawn, passed = (rollout(Sampling(temperature=0.7, seed=1, top_k=k))(chats, trainer) for k in (None, 10**6))
    assert passed["completion_ids"] == drawn["completion_ids"]
    assert passed["logprobs"] == [pytest.approx(row, abs=1e-4) for row in drawn["logprobs"]]
    assert images.call_count == 2


def test_what_it_cannot_do_is_named(trainer_with):
    with pytest.raises(ValueError, match="top_h"):
        trainer_with(rollout(), generation_kwargs={"top_h": 0.5}).train()
    with pytest.raises(TypeError, match=r"write Sampling\(\)"):
        rollout(Sampling)
