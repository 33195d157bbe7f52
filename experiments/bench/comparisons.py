"""The benchmark's P and S workloads: an option, the user's own Python or a strategy, and what it is compared with."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import LogitsProcessor, StopStringCriteria

from decodelab import (
    SMC,
    BeamHF,
    Bounds,
    Branches,
    ConstrainedBeam,
    ContrastiveSearch,
    DiverseBeam,
    DoLa,
    Engine,
    Greedy,
    JsonSchema,
    Output,
    Regex,
    Result,
    Rows,
    Sampling,
    SoftThinking,
    Strategy,
)
from decodelab.experiments.bench.end_to_end import Generated, engine_call, on_empty_cache
from decodelab.experiments.hf.reference import ConceptRescorer, Rescorer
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
from decodelab.experiments.runs.timing import SetUp

_SAMPLING, _BEAM = Sampling(4, temperature=TEMPERATURE, top_p=TOP_P), BeamHF(4)
_STOP_STRINGS = ["\n\nQuestion:", "</answer>"]
_PATTERN = "[a-z ]+#####"
_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "kind": {"enum": ["fruit", "vegetable", "grain"]},
        "sizes": {"type": "array", "items": {"type": "integer"}},
    },
    "required": ["name", "kind", "sizes"],
    "additionalProperties": False,
}
_PHRASES = [(101, 102), (111, 112)]
_ALTERNATIVES = 5
_STEERING = 0.5  # large enough that an output without it fails the rescoring


class Setting(NamedTuple):
    model: Any
    tokenizer: Any  # grown to the model's vocabulary; None unless the workload is among `READ_TEXT`
    shorten: int


class Aside(NamedTuple):
    """Work on the results that helps to judge the workload's time, and is timed by itself."""

    name: str
    work: Callable[[Sequence[Result]], object]


class Comparison(NamedTuple):
    task: Task
    ours: SetUp[Generated]
    baseline_name: str
    baseline: SetUp[Any]
    baseline_is_hf: bool = False
    hf: Callable[[Task], Any] | None = None  # sets HF up for the same work, if it stands beside the baseline
    aside: Aside | None = None
    holds: Callable[[Result, Output], bool] = lambda result, output: True  # what the rescoring does not show
    all_rows_finish: bool = True
    for_each_row: bool = False  # whether the sides score different numbers of rows, by which their times are divided
    rescorer: Callable[[], Rescorer] | None = None  # if the ids alone do not say what the model was fed


@contextmanager
def engine_side(task: Task, strategy: Strategy | None = None, **options: Any) -> Iterator[Callable[[], Generated]]:
    """`options` are for the engine alone."""
    workload = replace(task.workload, options={**task.workload.options, **options})
    with Engine(task.model, task.tokenizer) as engine:
        yield engine_call(engine, replace(task, workload=workload), strategy)


def _plain_task(setting: Setting) -> Task:
    workload = uniform("4 samples", _SAMPLING, 64, PROMPT_LENGTH // setting.shorten, 128 // setting.shorten)
    return random_task(workload, setting.model)


def _variant(setting: Setting, description: str, model: Any = None, **options: Any) -> Comparison:
    """P0 with `options` or on another `model`, against P0 itself."""
    plain = _plain_task(setting)
    workload = replace(plain.workload, description=f"{plain.workload.description}, {description}")
    if "eos_token_id" in options:
        workload = replace(workload, options={"eos_token_id": options["eos_token_id"]})
    task = replace(plain, workload=workload, model=model or plain.model, tokenizer=setting.tokenizer)
    return Comparison(task, partial(engine_side, task, **options), "P0", partial(engine_side, plain))


def _plain(setting: Setting) -> Comparison:
    task = _plain_task(setting)
    return Comparison(task, partial(engine_side, task), "HF's generate", partial(peers.hf, task), baseline_is_hf=True)


def _stop_strings(setting: Setting) -> Comparison:
    """Random weights write neither string, so every row is tested at every step."""

    def hf(task: Task) -> Any:
        return peers.hf(task, stopping_criteria=[StopStringCriteria(setting.tokenizer, _STOP_STRINGS)])

    return _variant(setting, "two stop strings", stop_strings=_STOP_STRINGS)._replace(hf=hf)


class _Idle(LogitsProcessor):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return scores


def _hf_processor(setting: Setting) -> Comparison:
    comparison = _variant(setting, "an HF processor that returns its scores", logits_processor=[_Idle()])
    return comparison._replace(hf=partial(peers.hf, logits_processor=[_Idle()]))


def _grammar(setting: Setting, description: str, ours: Regex | JsonSchema, theirs: peers.Guided) -> Comparison:
    comparison = _variant(setting, description, logits_processor=[ours], eos_token_id=setting.tokenizer.eos_token_id)

    def masks(results: Sequence[Result]) -> None:
        theirs.replay([output.token_ids for result in results for output in result.outputs])

    return comparison._replace(
        hf=lambda task: peers.hf(task, logits_processor=[theirs.processor(len(task.prompts[0]))]),
        aside=Aside("llguidance's masks on all cores", masks),
        holds=lambda _, output: theirs.allows(output.token_ids),
    )


def _regex(setting: Setting) -> Comparison:
    return _grammar(setting, "a regular expression", Regex(_PATTERN), peers.Guided(setting.tokenizer, _PATTERN))


def _schema(setting: Setting) -> Comparison:
    return _grammar(setting, "a JSON schema", JsonSchema(_SCHEMA), peers.Guided(setting.tokenizer, _SCHEMA))


def _logprobs(setting: Setting) -> Comparison:
    def holds(_: Result, output: Output) -> bool:
        return output.details is not None and all(
            abs(one.logprob - logprob) < 1e-4
            and len(one.top) == _ALTERNATIVES
            and (one.rank == 1) == (one.logprob == one.top[0][1])
            for one, logprob in zip(output.details, output.token_logprobs, strict=True)
        )

    def read(results: Sequence[Result]) -> object:
        return [output.details for result in results for output in result.outputs]

    comparison = _variant(setting, f"logprobs={_ALTERNATIVES}", logprobs=_ALTERNATIVES)
    return comparison._replace(aside=Aside("the first reading of all details", read), holds=holds)


def _own_temperatures(setting: Setting) -> Comparison:
    comparison = _variant(setting, "a temperature for each prompt")
    workload = comparison.task.workload
    temperatures = torch.linspace(TEMPERATURE - 0.1, TEMPERATURE + 0.1, len(workload.requests)).tolist()
    requests = [
        request._replace(strategy=replace(_SAMPLING, temperature=temperature))
        for request, temperature in zip(workload.requests, temperatures, strict=True)
    ]
    task = replace(comparison.task, workload=replace(workload, requests=requests))
    return comparison._replace(task=task, ours=partial(engine_side, task))


def _hook(setting: Setting) -> Comparison:
    model = copy.deepcopy(setting.model)
    layers = model.get_decoder().layers
    layers[len(layers) // 2].register_forward_hook(lambda module, inputs, output: output + _STEERING)
    return _variant(setting, "a forward hook on one layer", model)._replace(hf=peers.hf)


def _lora(setting: Setting) -> Comparison:
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)  # or it would add nothing
    return _variant(setting, "a LoRA of rank 16", get_peft_model(copy.deepcopy(setting.model), config).eval())


def _trace(setting: Setting) -> Comparison:
    def holds(result: Result, output: Output) -> bool:
        trace = result.trace
        return trace is not None and trace.token[trace.paths[output.index]].tolist() == output.token_ids

    return _variant(setting, "trace=True", trace=True)._replace(holds=holds)


def _scoring(setting: Setting) -> Comparison:
    model, count, given = setting.model, 32, 512 // setting.shorten
    # One output of that length for each prompt.
    task = random_task(uniform("engine.score", Greedy(), count, PROMPT_LENGTH // setting.shorten, given), model)
    continuations = torch.tensor(random_stream(model)[-count * given :]).view(count, given).tolist()

    @contextmanager
    def ours() -> Iterator[Callable[[], Generated]]:
        with Engine(model) as engine:
            yield on_empty_cache(engine, partial(engine.score, task.prompts, continuations))

    @contextmanager
    def hf() -> Iterator[Callable[[], list[list[float]]]]:
        yield partial(hf_logprobs, model, list(task.prompts), continuations)

    return Comparison(task, ours, "HF's forward pass", hf, baseline_is_hf=True)


@torch.inference_mode()
def hf_logprobs(model: Any, prompts: list[list[int]], continuations: list[list[int]]) -> list[list[float]]:
    """Of each continuation's tokens, from one batched pass that computes only the logits that are needed."""
    given = torch.tensor(continuations, device=model.device)
    ids = torch.cat([torch.tensor(prompts, device=model.device), given[:, :-1]], dim=1)
    logits = model(ids, use_cache=False, logits_to_keep=given.shape[1]).logits  # [prompts, tokens, vocab]
    losses = cross_entropy(logits.flatten(0, 1).float(), given.flatten(), reduction="none")
    return (-losses).view_as(given).tolist()


# The tutorial's first version, word for word.
@dataclass(frozen=True)
class SiblingBeam(Strategy):
    num_beams: int = 4
    penalty: float = 1.0
    num_return_sequences: int = 1

    def bounds(self, max_new_tokens: int) -> Bounds:
        return Bounds(rows=self.num_beams, outputs=self.num_return_sequences, shrinks=True)

    def step(self, rows: Rows) -> Branches:
        k = min(self.num_beams, rows.vocab)
        logprobs, tokens = rows.process(rows.log_softmax()).topk(k)  # [rows, k]: each row's children, best first
        totals = rows.score[:, None] + logprobs
        penalised = totals - self.penalty * torch.arange(k, device=totals.device)
        best = penalised.flatten().argsort(descending=True)[: self.num_beams - rows.finished]
        parent, token, total = best // k, tokens.flatten()[best], totals.flatten()[best]
        finished = rows.ends(parent, token)
        return Branches(parent, token, total.where(~finished, total / (rows.length[0] + 1)), finished)


def strategy_against(setting: Setting, strategy: Strategy, baseline: BeamHF | Sampling) -> Comparison:
    """Against the `baseline`, which has as many rows. Even a shortened run has room for the phrases."""
    new = max(128 // setting.shorten, sum(map(len, _PHRASES)))
    workload = uniform(type(strategy).__name__, baseline, 32, PROMPT_LENGTH // setting.shorten, new)
    plain = random_task(workload, setting.model)
    task, name = replace(plain, tokenizer=setting.tokenizer), type(baseline).__name__
    ours, theirs = partial(engine_side, task, strategy), partial(engine_side, plain)
    return Comparison(task, ours, name, theirs, all_rows_finish=isinstance(baseline, Sampling))


def _constrained(setting: Setting) -> Comparison:
    def holds(_: Result, output: Output) -> bool:
        return set(_PHRASES) <= set(itertools.pairwise(output.token_ids))

    return strategy_against(setting, ConstrainedBeam(4, constraints=_PHRASES), _BEAM)._replace(holds=holds)


def _soft_thinking(setting: Setting) -> Comparison:
    """It thinks to the limit. A second call, which is not timed, tells the rescoring of which tokens it thought."""
    strategy = SoftThinking(end_of_thinking=setting.model.config.vocab_size - 1, base=_SAMPLING)
    comparison = strategy_against(setting, strategy, _SAMPLING)

    def rescorer() -> Rescorer:
        with engine_side(comparison.task, strategy, logprobs=strategy.num_tokens, logprobs_of="processed") as call:
            return ConceptRescorer(setting.model, call().results)

    return comparison._replace(rescorer=rescorer)


def no_scores(candidates: Sequence[object]) -> list[float]:
    return [0.0] * len(candidates)


WORKLOADS: dict[str, Callable[[Setting], Comparison]] = {
    "P0": _plain,
    "P1": _stop_strings,
    "P2": _hf_processor,
    "P3-regex": _regex,
    "P3-json": _schema,
    "P4": _logprobs,
    "P5": _own_temperatures,
    "P6": _hook,
    "P7": _lora,
    "P8": _trace,
    "P9": _scoring,
    "S-step": partial(strategy_against, strategy=SiblingBeam(4), baseline=_BEAM),
    "S-constrained": _constrained,
    "S-contrastive": partial(strategy_against, strategy=ContrastiveSearch(4), baseline=_BEAM),
    "S-smc": partial(strategy_against, strategy=SMC(no_scores, 4), baseline=_SAMPLING),
    "S-dola": partial(strategy_against, strategy=DoLa(base=_SAMPLING), baseline=_SAMPLING),
    "S-soft": _soft_thinking,
    "S-diverse": partial(strategy_against, strategy=DiverseBeam(4, 2), baseline=_BEAM),
}
READ_TEXT = {"P1", "P3-regex", "P3-json", "S-smc"}
PACKAGES = {"P3-regex": "llguidance", "P3-json": "llguidance", "P7": "peft"}  # that a workload needs
