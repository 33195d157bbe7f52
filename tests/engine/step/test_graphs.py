import gc
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from decodelab import BeamHF, BeamLegacy, Engine, Greedy, Request, Sampling, Speculative
from decodelab.engine.base.graphs import Graphs
from decodelab.engine.base.staging import padded_size
from decodelab.engine.models.model import PagedModel
from decodelab.engine.step.group import Group
from tests.models import DEVICE, FAMILIES, blurred, shared, tiny
from tests.references import assert_matches, assert_right, assert_same, hf_outputs, random_prompt
from tests.strategies import Peeking


def test_a_draining_batch_meets_few_sizes_and_little_padding():
    sizes = {n: padded_size(n) for n in range(1, 1025)}
    assert len(set(sizes.values())) <= 30
    assert all(n <= size <= 1.5 * n for n, size in sizes.items())


BANS = [{}, {"no_repeat_ngram_size": 3, "repetition_penalty": 1.2, "bad_words_ids": [[1, 2]], "forced_eos_token_id": 3}]


def ragged():
    rng, kinds = random.Random(0), [BeamHF(4), Greedy(), BeamLegacy(3)]
    return [
        Request(random_prompt(rng), kinds[i % 3], max_new_tokens=5 + i, eos_token_id=[3], **BANS[i % 3 == 0])
        for i in range(12)
    ]


@pytest.mark.parametrize("pace", ["ahead"], indirect=True)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_warm_call_decodes_from_graphs_alone_and_never_stalls(family, pace, monkeypatch):
    model, requests, passes = shared(family), ragged(), []
    engine, forward = Engine(model, reuse=False), PagedModel.__call__
    engine.generate(requests)
    graphs = engine.stats.graphs

    monkeypatch.setattr(Group, "_step", lambda *_: pytest.fail("a step ran outside its graph"))
    monkeypatch.setattr(PagedModel, "__call__", lambda *args: passes.append(args) or forward(*args))
    real = Group.step

    set_sync_mode = torch.cuda.set_sync_debug_mode if DEVICE.type == "cuda" else lambda mode: None

    def forbidding_syncs(*args):
        set_sync_mode("error")  # from the first step on; waiting for an earlier step's event is allowed
        return real(*args)

    monkeypatch.setattr(Group, "step", forbidding_syncs)
    try:
        results = engine.generate(requests)
    finally:
        set_sync_mode("default")

    assert not passes
    assert engine.stats.graphs == graphs > 0
    for request, result in zip(requests, results, strict=True):
        assert_right(model, request, result)


@pytest.mark.parametrize("pace", ["ahead"], indirect=True)
@pytest.mark.parametrize("base", [Greedy(), Sampling(n=2, top_p=0.9)], ids=["greedy", "sampling"])
@pytest.mark.parametrize("draft", ["ngram", "model"])
def test_a_round_of_speculation_runs_from_graphs_with_its_draft(draft, base, pace, monkeypatch):
    engine, prompts = Engine(shared("gemma2")), [[1, 2, 3] * 5, [4, 5]]
    strategy = Speculative(draft if draft == "ngram" else blurred(shared("gemma2")), 3, base, branching=[2])
    first = engine.generate(prompts, strategy, seed=0, no_repeat_ngram_size=4)
    monkeypatch.setattr(Group, "_step", lambda *_: pytest.fail("a step ran outside its graph"))
    assert_same(engine.generate(prompts, strategy, seed=0, no_repeat_ngram_size=4), first)


@pytest.mark.gpu
def test_a_strategy_that_breaks_its_promise_runs_without_graphs_and_says_so(caplog):
    (result,) = Engine(shared()).generate([[1, 2]], Peeking(), max_new_tokens=9)
    assert "Peeking runs without CUDA graphs" in caplog.text
    assert_matches(result, hf_outputs(shared(), [1, 2], Greedy(), max_new_tokens=9))


@pytest.mark.gpu
def test_another_thread_may_wait_for_the_device_during_a_first_run_and_a_capture():
    graphs, read = Graphs(DEVICE), []

    def function(plan):
        read.append(other.submit(number.item).result())
        return plan["x"] + 1

    with ThreadPoolExecutor(1) as other:
        number = other.submit(lambda: torch.ones((), device=DEVICE)).result()
        results = [graphs.run("adding", "key", function, {"x": np.array([x])}).item() for x in range(3)]
    assert (results, read, len(graphs)) == ([1, 2, 3], [1, 1], 1)


@pytest.mark.gpu
def test_the_weights_are_held_once_and_closing_frees_the_rest():
    Engine(shared()).generate(ragged())  # cuBLAS keeps a workspace for good
    model = tiny(hidden_size=512, intermediate_size=2048, head_dim=128)
    gc.collect()
    before = torch.cuda.memory_allocated()
    engine = Engine(model)
    assert torch.cuda.memory_allocated() - before < 0.1 * model.get_memory_footprint()
    loaded = torch.cuda.memory_allocated()
    engine.generate(ragged())
    engine.close()
    assert torch.cuda.memory_allocated() <= loaded
