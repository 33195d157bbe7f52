"""The benchmark's T workloads: programs, each against plain sampling of as many rows for as many steps."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from decodelab import Engine, Node, Output, PowerSampling, Result, Sampling, StepBeam, Strategy, program
from decodelab.experiments.bench.comparisons import Comparison, Setting, engine_side, no_scores, strategy_against
from decodelab.experiments.bench.end_to_end import Generated, engine_call
from decodelab.experiments.measuring import peers
from decodelab.experiments.measuring.workloads import (
    PROMPT_LENGTH,
    TEMPERATURE,
    TOP_P,
    Task,
    random_stream,
    random_task,
    uniform,
)

_SAMPLING = Sampling(temperature=TEMPERATURE, top_p=TOP_P)
_TURNS, _IDLE_NODES = 4, 10_000


@program
async def step_search(root: Node, beams: int, samples: int, step: int) -> list[Node]:
    kept, sampling = [root] * beams, replace(_SAMPLING, n=samples)
    while not kept[0].finished:
        found = await asyncio.gather(*(beam.generate(sampling, max_new_tokens=step) for beam in kept))
        kept = sorted((node for nodes in found for node in nodes), key=lambda node: -node.logprob)[:beams]
    return kept


@program
async def with_tools(node: Node, sampled: int, results: dict[tuple, list[list[int]]]) -> Node:
    """`results` has what the tools return in each turn, by the request's prompt."""
    for result in results[tuple(node.request.prompt)]:
        (node,) = await node.generate(_SAMPLING, max_new_tokens=sampled)
        node = await node.extend(result)
    return node


@program
async def token_by_token(node: Node) -> Node:
    while not node.finished:
        token, _ = node.random.choice(await node.next_logprobs(top=8))
        node = await node.extend([token])
    return node


def _task(setting: Setting, name: str, prompts: int, new: int, samples: int = 1) -> Task:
    workload = uniform(name, replace(_SAMPLING, n=samples), prompts, PROMPT_LENGTH // setting.shorten, new)
    return random_task(workload, setting.model)


def _against_sampling(task: Task, strategy: Strategy) -> Comparison:
    ours, plain = partial(engine_side, task, strategy), partial(engine_side, task)
    return Comparison(task, ours, "Sampling", plain, all_rows_finish=False)


def _step_search(setting: Setting) -> Comparison:
    step = max(1, 32 // setting.shorten)
    task = _task(setting, f"4 beams x 4 samples, steps of {step}", 16, 16 * step, samples=16)
    return _against_sampling(task, step_search(4, 4, step))


def _power_sampling(setting: Setting) -> Comparison:
    block = max(1, 96 // setting.shorten)
    task = _task(setting, f"power sampling, blocks of {block}, 4 moves", 64, 4 * block)
    comparison = _against_sampling(task, PowerSampling(moves=4, block_size=block))
    return comparison._replace(baseline_name="Sampling, for each token", for_each_row=True)


def _tools(setting: Setting) -> Comparison:
    """The baseline samples as many tokens, and then reads each request's given ones as one more prompt."""
    sampled, given, count = max(1, 64 // setting.shorten), max(1, 256 // setting.shorten), 64
    task = _task(setting, f"{_TURNS} turns of {sampled} sampled and {given} given", count, _TURNS * (sampled + given))
    stream = iter(random_stream(setting.model)[::-1])
    prompts = [[next(stream) for _ in range(_TURNS * given)] for _ in range(count)]
    turns = [[prompt[turn * given :][:given] for turn in range(_TURNS)] for prompt in prompts]

    @contextmanager
    def plain() -> Iterator[Callable[[], object]]:
        with Engine(setting.model) as engine:
            sample = engine_call(engine, _task(setting, "", count, _TURNS * sampled))
            yield lambda: (sample(), engine.generate(prompts, _SAMPLING, max_new_tokens=1))

    def holds(result: Result, output: Output) -> bool:
        appended = [token for token, is_given in zip(output.token_ids, output.given, strict=True) if is_given]
        return appended == prompts[int(result.id)]

    comparison = _against_sampling(task, with_tools(sampled, dict(zip(map(tuple, task.prompts), turns, strict=True))))
    return comparison._replace(baseline_name="Sampling and prefill", baseline=plain, holds=holds)


def _token_by_token(setting: Setting) -> Comparison:
    task = _task(setting, "next_logprobs and extend at each token", 256, max(1, 64 // setting.shorten))
    comparison = _against_sampling(task, token_by_token())
    return comparison._replace(baseline_name="HF's generate", baseline=partial(peers.hf, task), baseline_is_hf=True)


@contextmanager
def _beside_idle_nodes(task: Task, count: int) -> Iterator[Callable[[], Generated]]:
    """Plain sampling, while a program holds so many nodes. Emptying the cache would take their keys, so it stays."""
    made = asyncio.Event()

    @program
    async def holding(root: Node) -> Sequence[Node]:
        if root.request.id == "1":  # its result gives the stream's reader the turn
            await made.wait()
            return [root]
        nodes = await root.generate(replace(_SAMPLING, n=count), max_new_tokens=4)
        made.set()
        await asyncio.Event().wait()
        return nodes

    new = task.workload.requests[0].new_tokens
    with Engine(task.model) as engine, closing(engine.stream(task.prompts[:2], holding(), seed=0)) as stream:
        next(stream)
        yield lambda: Generated(engine.generate(task.prompts, _SAMPLING, max_new_tokens=new, seed=0), engine.stats)


def _idle_nodes(setting: Setting) -> Comparison:
    count = _IDLE_NODES // setting.shorten
    task = _task(setting, f"sampling beside {count:,} idle nodes", 64, max(1, 128 // setting.shorten))
    return Comparison(task, partial(_beside_idle_nodes, task, count), "One node", partial(_beside_idle_nodes, task, 1))


def _step_beam(setting: Setting) -> Comparison:
    """Random weights never write its delimiter, so each line is sought for it and runs to its limit."""
    line = max(1, 16 // setting.shorten)
    strategy = StepBeam(no_scores, 2, 2, delimiter="\n#####\n", max_line_tokens=line, sampling=_SAMPLING)
    return strategy_against(setting, strategy, replace(_SAMPLING, n=4))._replace(all_rows_finish=False)


WORKLOADS: dict[str, Callable[[Setting], Comparison]] = {
    "S-stepbeam": _step_beam,
    "T1": _step_search,
    "T2": _power_sampling,
    "T3": _tools,
    "T4": _token_by_token,
    "T5": _idle_nodes,
}
READ_TEXT = {"S-stepbeam"}
