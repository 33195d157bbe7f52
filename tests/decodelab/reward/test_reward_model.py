"""`RewardModel`, against HF's forward pass on one unpadded text."""

import asyncio
import gc

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoModelForTokenClassification

from decodelab import SMC, BestOfN, Candidate, Compute, Engine, Request, RewardModel, Sampling, StepBeam, program
from decodelab.engine.results.compute import metered
from decodelab.engine.results.model_size import ModelSize
from decodelab.engine.runner.runner import PagedRunner
from decodelab.engine.scheduling import pool_sizing
from decodelab.reward import paged
from tests.models import DEVICE, byte_tokenizer, save_text_model, shared, tiny_config
from tests.sweeps import sweep

KINDS = {"sequence": AutoModelForSequenceClassification, "token": AutoModelForTokenClassification}
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[bot]{% endif %}"
)
STEPS = ["First, add the two numbers up.", " Then halve what comes out.", " So", " the answer is 42."]
GROWING = ["".join(STEPS[:count]) for count in range(5)]
TEXTS = [*GROWING, "x" * 14, "x" * 30, "First, add the two numbers and stop.", GROWING[2]]  # two fill whole blocks


def classifier(family="llama", kind="sequence", labels=2, **changes):
    torch.manual_seed(0)
    settings = {"vocab_size": 257, "num_labels": labels, "pad_token_id": 0} | changes
    if family in ("bert", "roberta"):
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
        config = AutoConfig.for_model(family, **sizes, initializer_range=0.3, max_position_embeddings=128, **settings)
    else:
        config = tiny_config(family, **settings)
    return KINDS[kind].from_config(config, attn_implementation="eager").to(DEVICE).eval()


def tokenizer(template=None):
    made = byte_tokenizer(chat=False)
    made.chat_template = template
    return made


def by_hf(model, whole, label=-1, words=None):
    ids = (words or tokenizer())(whole, return_tensors="pt")["input_ids"].to(model.device)
    with torch.no_grad():
        logits = model(ids).logits[0]
    logits = logits[-1] if logits.ndim == 2 else logits
    return (logits.sigmoid() if len(logits) == 1 else logits.softmax(0))[label].item()


def candidates(texts, prompt="Q:"):
    return [Candidate(text=text, token_ids=[], logprob=0.0, finished=False, prompt=prompt, record={}) for text in texts]


def close(values):
    return pytest.approx(values, abs=2e-5)


@pytest.fixture
def passes(monkeypatch):
    """How many tokens each paged pass computes."""
    counts, prefill = [], PagedRunner.prefill

    def counting(runner, plan, *args, **kwargs):
        counts.append(len(plan["tokens"]))
        return prefill(runner, plan, *args, **kwargs)

    monkeypatch.setattr(PagedRunner, "prefill", counting)
    return counts


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "family", sweep(["llama", "gpt2", "gemma2", "mistral", "qwen3", "mixtral", "gpt_neox"], quick=["llama", "gemma2"])
)
def test_a_causal_model_equals_hf_from_its_cache(family, kind, passes):
    model = classifier(family, kind)
    reward, wanted = RewardModel(model, tokenizer()), [by_hf(model, "Q:" + text) for text in TEXTS]
    passes.clear()
    assert [reward(candidates([text]))[0] for text in TEXTS] == close(wanted)
    assert len(passes) == len(TEXTS)
    assert reward(candidates(TEXTS)) == close(wanted)
    reward.clear_cache()
    assert reward(candidates(TEXTS)) == close(wanted)
    assert np.std(wanted) > 0.01


@pytest.mark.parametrize(("family", "kind"), [("bert", "sequence"), ("bert", "token"), ("roberta", "sequence")])
def test_a_bidirectional_model_equals_hf_in_one_padded_batch(family, kind):
    model = classifier(family, kind, labels=3)
    wanted, reward, shapes = [by_hf(model, "Q:" + t, 1) for t in TEXTS], RewardModel(model, tokenizer(), label=1), []
    model.train().register_forward_hook(lambda _, __, output: shapes.append(len(output.logits)))
    with metered() as meter:
        assert reward(candidates(TEXTS)) == close(wanted)
    assert (shapes, model.training) == ([len(set(TEXTS))], True)
    assert meter.total.tokens == sum(len("Q:" + text) for text in TEXTS)


def test_a_bidirectional_model_costs_what_torch_counts():
    model, counter = classifier("bert"), FlopCounterMode(display=False)
    with counter, torch.no_grad():
        model(torch.arange(9, device=DEVICE)[None])
    assert ModelSize.of(model).bidirectional(9) == Compute(1, 9, counter.get_total_flops())


@pytest.mark.parametrize(("kind", "pad"), [("sequence", 0), ("sequence", None), ("token", 0)])
def test_a_chat_templates_ending_follows_the_text_and_a_final_pad_is_pooled_as_in_hf(kind, pad, passes):
    model = classifier(kind=kind, labels=1, pad_token_id=pad)
    reward = RewardModel(model, tokenizer(TEMPLATE))
    passes.clear()
    wanted = [by_hf(model, f"[user]Q:<end>[assistant]{text}<end>") for text in GROWING]
    assert [reward(candidates([text]))[0] for text in GROWING] == close(wanted)
    assert all(count <= len(step) + 16 + 1 for count, step in zip(passes[1:], STEPS, strict=True))


@pytest.mark.parametrize(
    ("template", "prompt", "whole"),
    [
        (TEMPLATE, ["system", "user"], "[system]a<end>[user]a<end>[assistant]b<end>"),
        (TEMPLATE, ["user", "assistant"], "[user]a<end>[assistant]ab<end>"),
        (None, ["system", "user"], "a\n\na\n\nb"),
    ],
)
def test_a_chat_prompt_gets_the_text_as_its_answer(template, prompt, whole):
    model, messages = classifier(), [{"role": role, "content": "a"} for role in prompt]
    assert RewardModel(model, tokenizer(template))(candidates(["b"], messages)) == close([by_hf(model, whole)])


def test_a_format_and_a_named_label_are_followed():
    model = classifier(id2label={0: "right", 1: "wrong"})
    reward = RewardModel(model, tokenizer(TEMPLATE), label="right", format=lambda prompt, text: f"{text}|{prompt}")
    assert reward(candidates(["b"])) == close([by_hf(model, "b|Q:", 0)])


def test_a_step_computes_only_its_new_tokens_and_siblings_share_their_stem(passes):
    reward, stem = RewardModel(classifier(), tokenizer()), "y" * 158  # ten blocks, with the prompt
    passes.clear()
    with metered() as meter:
        reward(candidates([stem + "abc", stem + "de"]))
        reward(candidates([stem + "abcfghi"]))
    assert passes == [160 + 3 + 2, 7]  # the block that was not full is computed again
    assert (meter.total.rows, meter.total.tokens) == (3, 160 + 3 + 2 + 4)


def test_the_pool_grows_rather_than_forget_the_texts_of_a_wide_search(passes):
    reward, texts = RewardModel(classifier(), tokenizer()), [f"{i:02}" * 79 + "." for i in range(40)]
    for text in texts:
        reward(candidates([text]))
    passes.clear()
    reward(candidates([text + "more" for text in texts]))
    assert passes == [40 * 5]


def test_a_pool_that_cannot_grow_takes_the_texts_in_turns_or_says_so(monkeypatch):
    monkeypatch.setattr(paged, "Sizing", lambda _: pool_sizing.Sizing(7))
    model = classifier()
    reward = RewardModel(model, tokenizer())
    with pytest.raises(ValueError, match="cannot hold the reward model's keys for 202 tokens"):
        reward(candidates(["z" * 40, "z" * 200]))
    texts = ["z" * 40, *TEXTS, "w" * 100]
    assert reward(candidates(texts)) == close([by_hf(model, "Q:" + text) for text in texts])
    reward._paged.runner.cache.check()


def test_it_follows_a_model_that_is_trained_or_hooked_meanwhile(caplog):
    model = classifier()
    reward, found = RewardModel(model, tokenizer()), []
    changes = [
        lambda: None,
        lambda: model.model.layers[0].self_attn.v_proj.weight.data.mul_(2),
        lambda: setattr(model, "score", torch.nn.Linear(32, 2, device=DEVICE)),
        lambda: model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: -output),
    ]
    for change in changes:
        change()
        found += reward(candidates(GROWING[-1:]))
        assert found[-1] == close(by_hf(model, "Q:" + GROWING[-1]))
    assert len(set(found)) == 4
    assert caplog.text.count("has no cache, and reads each text whole: it has hooks") == 1


def test_a_lora_with_a_trained_head_keeps_the_cache(passes):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(classifier(), peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    model.score.modules_to_save["default"].weight.data.neg_()
    reward = RewardModel(model, tokenizer())
    passes.clear()
    assert reward(candidates(["ab"])) == close([by_hf(model, "Q:ab")])
    with model.disable_adapter():
        assert reward(candidates(["ab"])) == close([by_hf(model, "Q:ab")])
    assert passes.count(4) == 2


@program
async def judged(node, reward):
    """Returns what the record's texts score, or the error."""
    nodes = [await node.extend(text) for text in node.request.record["texts"]]
    await node.request.record["ready"].wait()
    try:
        return node.output(scores=await reward.score(nodes))
    except ValueError as error:
        return node.output(error=str(error))


def judge_together(reward, asked):
    engine = Engine(shared(vocab_size=257, max_position_embeddings=512), byte_tokenizer())
    ready = asyncio.Barrier(len(asked))
    requests = [Request("Q:", record={"texts": texts, "ready": ready}) for texts in asked]
    return engine.generate(requests, judged(reward), max_new_tokens=300)


def test_programs_that_ask_together_share_a_pass_and_each_pays_as_if_alone():
    model, asked = classifier(), [GROWING[:2], GROWING[1:4], [], ["other"]]
    reward, calls = RewardModel(model, tokenizer()), []
    scores, reward._scores = reward._scores, lambda sequences: calls.append(len(sequences)) or scores(sequences)
    found = judge_together(reward, asked)
    assert calls == [6]
    for texts, result in zip(asked, found, strict=True):
        assert result.outputs[0].extras["scores"] == close([by_hf(model, "Q:" + text) for text in texts])
        assert result.stats.compute == judge_together(reward, [texts])[0].stats.compute
        assert result.stats.compute.rows == result.stats.rows + len(texts)


def test_a_text_that_it_cannot_read_troubles_only_its_own_program():
    reward = RewardModel(classifier(), tokenizer())
    long, short = judge_together(reward, [["too long" * 35], ["fine"]])
    assert "exceeds the reward model's context" in long.outputs[0].extras["error"]
    (alone,) = judge_together(reward, [["fine"]])
    assert (short.outputs[0].extras, short.stats.compute) == (alone.outputs[0].extras, alone.stats.compute)


@pytest.mark.parametrize(
    "search",
    [lambda f: BestOfN(f, base=Sampling(n=3)), lambda f: SMC(f, n=3), lambda f: StepBeam(f, max_line_tokens=2)],
)
def test_a_strategy_decodes_as_with_hfs_numbers_and_each_request_pays_for_its_own_texts(search, pace):
    model, engine = classifier(), Engine(shared(vocab_size=257), byte_tokenizer())
    reward, read = RewardModel(model, tokenizer()), {"Q:": [], "Another Q:": []}

    def plain(asked):
        for one in asked:
            read[one.prompt].append(tokenizer()(one.prompt + one.text)["input_ids"])
        return [by_hf(model, one.prompt + one.text) for one in asked]

    wanted, found = (engine.generate(list(read), search(f), max_new_tokens=5, seed=1) for f in (plain, reward))
    for texts, ours, theirs in zip(read.values(), found, wanted, strict=True):
        assert [one.token_ids for one in ours.outputs] == [one.token_ids for one in theirs.outputs]
        prefixes = {tuple(ids[: end + 1]) for ids in texts for end in range(len(ids))}
        spent = ModelSize.of(model).causal(np.array([len(prefix) - 1 for prefix in prefixes]), len(texts))
        assert ours.stats.compute == theirs.stats.compute + spent
    gc.collect()
    assert not reward._paid


def test_programs_share_each_rounds_pass_and_pay_what_they_would_alone():
    model, engine = classifier(), Engine(shared(vocab_size=257), byte_tokenizer())
    reward, rounds = RewardModel(model, tokenizer()), []

    @program
    async def best_steps(node):
        while not node.finished:
            steps = await node.generate(Sampling(n=3), max_new_tokens=3)
            scores = await reward.score(steps)
            assert scores == close([by_hf(model, node.request.prompt + step.text) for step in steps])
            node = steps[np.argmax(scores)]
        return node

    scores, reward._scores = reward._scores, lambda sequences: rounds.append(len(sequences)) or scores(sequences)
    requests, options = [Request("Q" * size, id=str(size)) for size in (1, 5, 40)], {"max_new_tokens": 9, "seed": 0}
    together = engine.generate(requests, best_steps(), ignore_eos=True, **options)
    assert rounds == [9, 9, 9]
    for request, result in zip(requests, together, strict=True):
        (alone,) = engine.generate([request], best_steps(), ignore_eos=True, **options)
        assert (result.outputs[0].token_ids, result.stats) == (alone.outputs[0].token_ids, alone.stats)
    assert [one.stats.compute.rows - one.stats.rows for one in together] == [9, 9, 9]


@pytest.mark.parametrize("kind", KINDS)
def test_it_loads_either_kind_from_a_folder_with_its_tokenizer(kind, tmp_path):
    (model := classifier(kind=kind)).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    assert RewardModel(tmp_path)(candidates(["ab<end>"])) == close([by_hf(model, "Q:ab<end>")])


def test_mistakes_are_named(tmp_path):
    model, words = classifier(), tokenizer()
    mistakes = {
        "holds a LlamaForCausalLM, which is not a sequence- or token-class": lambda: RewardModel(
            save_text_model(tmp_path)
        ),
        "LlamaForCausalLM is not a sequence- or token-class": lambda: RewardModel(shared(), words),
        "no label 'good'; its labels are LABEL_0, LABEL_1": lambda: RewardModel(model, words, label="good"),
        "label must be": lambda: RewardModel(model, words, label=2),
        "found no tokenizer": lambda: RewardModel(model),
        "is the tokenizer its own": lambda: RewardModel(classifier(vocab_size=19), words),
        "257 tokens exceeds the reward model's context of 256": lambda: RewardModel(model, words)(
            candidates(["a" * 255])
        ),
        "128 tokens exceeds the reward model's context of 127": lambda: RewardModel(classifier("roberta"), words)(
            candidates(["a" * 126])
        ),
        "without tokens": lambda: RewardModel(model, words)(candidates([""], "")),
        "prompt of token ids": lambda: RewardModel(model, words)(candidates(["a"], [1, 2])),
        "format must be a function": lambda: RewardModel(model, words, format="{prompt}{text}"),
        "format must return": lambda: RewardModel(model, words, format=lambda *_: None)(candidates(["a"])),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()


@pytest.mark.hub
def test_a_real_sentiment_model_equals_hf():
    reward = RewardModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english", label="POSITIVE")
    texts = [" a joy from start to end.", " dull.", " long, but it had its moments"]
    found = reward(candidates(texts, "The film was"))
    assert found == close([by_hf(reward.model, "The film was" + text, 1, reward.tokenizer) for text in texts])
    assert found[0] > 0.9 > 0.1 > found[1]


@pytest.mark.hub
@pytest.mark.parametrize("kind", KINDS)
def test_a_real_language_model_under_a_new_head_equals_hf_from_its_cache(kind, passes):
    """Its tokenizer merges characters across the end of a step, so a longer text need not continue the same ids."""
    torch.manual_seed(0)
    model = KINDS[kind].from_pretrained("distilbert/distilgpt2").to(DEVICE)
    reward, whole = RewardModel(model), " ".join(STEPS * 3)
    texts = [whole[:end] for end in range(11, len(whole), 29)]
    passes.clear()
    assert [reward(candidates([text]))[0] for text in texts] == close(
        [by_hf(model, "Q:" + text, words=reward.tokenizer) for text in texts]
    )
    assert passes[-1] < 32 < len(reward.tokenizer(texts[-1])["input_ids"])
