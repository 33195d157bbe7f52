"""What the ranks run. Each function is a script of the kind that torchrun would start."""

import asyncio
import atexit
import functools
import gc
import os
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.distributed import DistributedConfig

import decodelab
from decodelab import (
    BeamHF,
    BeamLegacy,
    ContrastiveSearch,
    DoLa,
    Engine,
    Greedy,
    Guidance,
    Request,
    Sampling,
    SoftThinking,
    Speculative,
)
from decodelab.engine.fusion.modules import FusedLayer
from decodelab.engine.kv.pool import KeyPool
from decodelab.engine.parallel.ranks import Ranks
from tests import preemption
from tests.models import DEVICE, blurred
from tests.programs import wandering
from tests.ranks import paced

PROMPTS = [[1, 2, 3, 4, 5] * 3, [1, 2, 3, 4, 5] * 2 + [18, 9], [17], [12, 6, 16, 11]]


def whole(folder):
    return AutoModelForCausalLM.from_pretrained(folder, use_kernels=False).to(DEVICE)


def sharded(folder, kind=AutoModelForCausalLM, **more):
    config = DistributedConfig(tp_size=dist.get_world_size(), **more)
    return kind.from_pretrained(folder, distributed_config=config, use_kernels=False)


def no_repeats(input_ids, scores):
    return scores.scatter(1, input_ids[:, -2:], -torch.inf)


def likes_sevens(candidates):
    return [float(one.token_ids.count(7)) for one in candidates]


CALLS = {
    "greedy": lambda folder: (Greedy(), {}),
    "beam": lambda folder: (BeamHF(4, num_return_sequences=2), {}),
    "legacy beam": lambda folder: (BeamLegacy(3), {}),
    "sampling": lambda folder: (Sampling(3, top_p=0.9), {"logprobs": 2}),
    "draft": lambda folder: (Speculative(blurred(whole(folder)), 3), {}),
    "n-grams": lambda folder: (Speculative("ngram", 3, base=Sampling()), {}),
    "program": lambda folder: (wandering(rounds=2), {}),
    "processor": lambda folder: (BeamHF(2), {"logits_processor": [no_repeats]}),
    "hidden states and the head": lambda folder: (DoLa([0]), {}),
    "prompts' states": lambda folder: (ContrastiveSearch(3), {}),
    "fed embeddings": lambda folder: (SoftThinking(3, end_of_thinking=5), {}),
    "itself as a companion": lambda folder: (Guidance(2.0, [3, 4]), {}),
}


def decode(model, folder, name, cache_tokens=None):
    strategy, options = CALLS[name](folder)
    with Engine(model, cache_tokens=cache_tokens, block_size=4) as engine:
        results = engine.generate(PROMPTS, strategy, seed=3, max_new_tokens=12, eos_token_id=[0], **options)
        return results, engine.stats


def decode_sharded(folder, name, pace, preempts):
    with paced(pace), pytest.MonkeyPatch.context() as patch:
        if preempts:
            preemption.preempt_often(patch)
        return decode(sharded(folder), folder, name, 64 if preempts else None)


def runner_of(engine):
    (runner,) = engine._runners.kept.values() or [engine._core.runner]
    return runner


def shares(folder, pace):
    """What this rank holds and does in a beam search, and whether its pools and graphs then go."""
    with paced(pace):
        engine = Engine.from_pretrained(folder, tensor_parallel=dist.get_world_size(), block_size=4)
        results = [engine.generate(PROMPTS, BeamHF(3), max_new_tokens=8) for _ in range(2)][1]
        graphs = len(engine._runners.graphs) if dist.get_rank() else engine.stats.graphs
    runner = runner_of(engine)
    found = {
        "results": results,
        "weights": sum(weight.numel() for weight in runner.model.plain.parameters()),
        "heads": [pool.entries.shape[3] for pool in runner.cache.pools],
        "fused": sum(type(module) is FusedLayer for module in runner.model.module.modules()),
        "graphs": graphs,
        "slow_paths": engine.stats.slow_paths,
    }
    assert all(pool.bytes for pool in runner.cache.pools)
    engine.clear_cache()
    assert not any(pool.bytes for pool in runner.cache.pools)
    engine.close()
    runner = weakref.ref(runner)
    gc.collect()
    assert (runner(), len(engine._runners.graphs)) == (None, 0)
    return found


def graphs_at_the_end(folder, closes):
    """How many this rank has before and after the engine is closed, or else the process's exit handlers have run."""
    at_exit = []
    with paced("ahead"), pytest.MonkeyPatch.context() as patch:
        model = sharded(folder)
        patch.setattr(atexit, "register", lambda *call: at_exit.append(functools.partial(*call)))
        engine = Engine(model)
        engine.generate(PROMPTS, Greedy(), max_new_tokens=4)
        graphs = engine._runners.graphs if dist.get_rank() else engine._core.loops[0].buffers.graphs
        before = len(graphs)
        for end in [engine.close] if closes else [one for one in at_exit if "sharded" in one.func.__module__]:
            end()
        return before, len(graphs)


def a_start_after_a_failure():
    """On the same store, as after torchrun's restart."""
    with pytest.raises(ZeroDivisionError), Ranks().failures.fatal():
        raise ZeroDivisionError
    ranks = Ranks()
    time.sleep(0.5)  # for its watcher to look
    return ranks.tell("still running")


def unseeded(folder):
    torch.manual_seed(dist.get_rank())
    return Engine(sharded(folder)).generate(PROMPTS, Sampling(2), max_new_tokens=10)


def callbacks(folder):
    """How often each kind ran on this rank, and the results."""
    engine, ran = Engine(sharded(folder)), []

    def processor(input_ids, scores):
        ran.append("processor")
        return scores + torch.rand_like(scores)

    def tool(ids):
        ran.append("tool")
        return engine.score([ids], [[[7]]])[0].outputs[0].logprob

    @decodelab.program
    async def with_a_tool(node):
        (node,) = await node.generate(max_new_tokens=3)
        with ThreadPoolExecutor(1) as threads:
            score = await asyncio.get_running_loop().run_in_executor(threads, tool, list(node.token_ids))
        return node.output(score + tool([1]), process=os.getpid())

    results = engine.generate(
        PROMPTS[:1], Greedy(), logits_processor=[processor], max_new_tokens=4, on_result=ran.append
    )
    results += engine.generate(PROMPTS[:2], with_a_tool(), max_new_tokens=8)
    return [one if isinstance(one, str) else "on_result" for one in ran], results


def other_calls(model):
    """Everything else that a script may ask of an engine."""
    engine, found = Engine(model, block_size=4), {}

    async def together():
        async def twice(prompt, length):
            return [(await engine.agenerate([prompt], Greedy(), max_new_tokens=length))[0] for _ in range(2)]

        return await asyncio.gather(twice(PROMPTS[0], 9), twice(PROMPTS[2], 2))

    found["tasks"] = [result for task in asyncio.run(together()) for result in task]
    found["score"] = engine.score(iter(PROMPTS[:2]), [[[3, 4], [5]], [[6]]])
    found["stream"] = [
        event.result for event in engine.stream(PROMPTS[2:], Greedy(), max_new_tokens=5) if event.finished
    ]
    for _ in engine.stream(PROMPTS, Greedy(), max_new_tokens=9, logits_processor=[no_repeats]):
        break
    vectors = torch.arange(3 * 32.0).view(3, 32).sin()
    found["embeds"] = engine.generate(Request(inputs_embeds=vectors), Greedy(), max_new_tokens=5)
    first = engine.generate(PROMPTS[:1], Greedy(), max_new_tokens=12)[0]
    found["next turn"] = engine.generate([PROMPTS[0] + first.outputs[0].token_ids], Greedy(), max_new_tokens=3)
    assert found["next turn"][0].stats.cached_tokens >= 24
    ids = torch.tensor([PROMPTS[0]], device=DEVICE)
    return found, decodelab.generate(model, ids, num_beams=2, max_new_tokens=5).tolist()


def other_calls_sharded(folder):
    return other_calls(sharded(folder))


def an_abort(folder):
    engine = Engine(sharded(folder))
    requests = [Request([1, 2], id="short", max_new_tokens=2), Request([3], id="long", max_new_tokens=200)]
    return [result.error for result in engine.generate(requests, Greedy(), on_result=lambda _: engine.abort("long"))]


def errors_that_all_ranks_get(folder):
    model = sharded(folder)
    engine = Engine(model)

    def broken(input_ids, scores):
        raise KeyError("from the processor")

    with pytest.raises(KeyError, match="from the processor"):
        engine.generate(PROMPTS, Greedy(), logits_processor=[broken], max_new_tokens=3)
    with pytest.raises(ValueError, match="max_new_tokens"):
        engine.generate(PROMPTS, Greedy(), max_new_tokens=-1)
    with pytest.raises(ValueError, match="a companion cannot be sharded"):
        engine.generate(PROMPTS, Speculative(sharded(folder)), max_new_tokens=3)
    with pytest.raises(RuntimeError, match="cannot call the sharded model"):
        engine.generate(PROMPTS, Greedy(), logits_processor=[lambda ids, _: model(ids).logits[:, -1]], max_new_tokens=3)
    with pytest.raises(ValueError, match="a reward model cannot be sharded"):
        decodelab.RewardModel(sharded(folder, AutoModelForSequenceClassification))
    with pytest.raises(ValueError, match="has no block ranges"):
        engine.block_range("0")
    with pytest.raises(ValueError, match='cannot run on backend="reference"'):
        Engine(model, backend="reference")
    with pytest.raises(ValueError, match=r"splits model\.layers\.0\.mlp\.up_proj in the style 'packed_colwise'"):
        Engine(sharded(folder, tp_plan={"model.layers.*.mlp.up_proj": "packed_colwise"}))
    hook = model.model.layers[1].register_forward_hook(lambda *_: None)
    if dist.get_rank() != 1:
        hook.remove()
    with pytest.raises(ValueError, match=r"it has a hook on model\.layers\.1"):
        engine.generate(PROMPTS, Greedy(), max_new_tokens=3)
    hook.remove()
    return engine.generate(PROMPTS, Greedy(), max_new_tokens=3)


def a_change_on_one_rank(folder):
    """How much of a prompt is reused before and after it, and the results after it."""
    engine = Engine(model := sharded(folder), block_size=4)
    before = [engine.generate(PROMPTS[:1], Greedy(), max_new_tokens=4) for _ in range(2)][1]
    if dist.get_rank() == 1:
        with torch.no_grad():
            model.model.layers[0].mlp.down_proj.weight.to_local().zero_()
    return before, engine.generate(PROMPTS[:1], Greedy(), max_new_tokens=4)


def one_rank_short_of_memory(folder, blocks):
    """Rank 1 has room for so many. Returns the results and the size of this rank's pool."""
    resize = KeyPool.resize

    def limited(pool, wanted, through_host=False):
        if dist.get_rank() == 1 and wanted > blocks:
            raise torch.OutOfMemoryError("rank 1 is full")
        resize(pool, wanted, through_host)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KeyPool, "resize", limited)
        patch.setattr("decodelab.engine.scheduling.pool_sizing._LEAST_BYTES", 0)
        engine = Engine(sharded(folder), block_size=4)
        results = engine.generate(PROMPTS, Sampling(3), seed=0, max_new_tokens=40)
    return results, engine.stats.preemptions, runner_of(engine).cache.pools[0].blocks.size


def too_few_heads(folder):
    with pytest.raises(ValueError, match="num_key_value_heads=2 cannot be split evenly over 4 ranks"):
        Engine.from_pretrained(folder, tensor_parallel=4)
    with pytest.raises(ValueError, match="num_key_value_heads=2 cannot be split evenly over 4 ranks"):
        Engine(sharded(folder))


@paced("in_step")
def a_failure(folder, rank, how):
    """That rank fails in the middle of a pass. If it can, it then lives on, so that no connection closes."""
    engine, calls = Engine(sharded(folder)), iter(range(100))
    norm = runner_of(engine).model.module.model.norm
    forward = norm.forward

    def failing(x):
        if next(calls) == 2:
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ZeroDivisionError("the cause")
        return forward(x)

    if dist.get_rank() == rank:
        norm.forward = failing
    engine.generate(PROMPTS, Greedy(), max_new_tokens=8)


def other_prompts(folder):
    engine = Engine(sharded(folder))
    for _ in range(2):
        engine.generate([[1, 2 + dist.get_rank()]], Greedy(), max_new_tokens=2)


def forced_on_one_rank(folder, name):
    """transformers shards nothing for one rank, so its plan is applied here. Also counts the collectives' calls."""
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism

    model, calls = whole(folder), {"captured": 0, "plain": 0}
    apply_tensor_parallelism(
        model, dist.init_device_mesh(DEVICE.type, (1,)), model._expand_parallel_plan(model.tp_plan)
    )

    def counted(collective, *arguments):
        calls["captured" if DEVICE.type == "cuda" and torch.cuda.is_current_stream_capturing() else "plain"] += 1
        return collective(*arguments)

    strategy, options = CALLS[name](folder)
    with pytest.MonkeyPatch.context() as patch, Engine(model, reuse=False) as engine:
        patch.setattr(dist, "all_reduce", functools.partial(counted, dist.all_reduce))
        rounds = []
        for _ in range(3):
            calls.update(captured=0, plain=0)
            results = engine.generate(PROMPTS, strategy, seed=3, max_new_tokens=12, eos_token_id=[0], **options)
            rounds.append(dict(calls))
        return results, engine.stats, rounds
