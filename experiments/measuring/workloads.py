"""The benchmark's models and requests, and the least time in which a device could do them."""

import itertools
import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from decodelab import BeamHF, Greedy, Sampling
from decodelab.engine.models.loading import resolve_quantization
from decodelab.experiments.hf.reference import HFStrategy
from decodelab.experiments.runs.timing import DeviceLimits

VOCAB = 128_256
SIZES = ("1B", "8B", "Q8-nf4")  # the models of the G workloads
HYBRID = "Qwen3.5-0.8B"  # that of the R workloads, three of whose layers in four are recurrent
PROMPT_LENGTH, TEMPERATURE, TOP_P = 256, 0.6, 0.95  # of the F, L, P and S workloads


class ModelShape(NamedTuple):
    """The fields of a transformers config."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    tie_word_embeddings: bool


SHAPES = {
    "1B": ModelShape("llama", VOCAB, 2048, 8192, 16, 32, 8, 64, 8192, tie_word_embeddings=True),
    "8B": ModelShape("llama", VOCAB, 4096, 14336, 32, 32, 8, 128, 8192, tie_word_embeddings=False),
    "Q1.5": ModelShape("qwen2", 151_936, 1536, 8960, 28, 12, 2, 128, 131_072, tie_word_embeddings=True),
    "Q8": ModelShape("qwen3", 151_936, 4096, 12288, 36, 32, 8, 128, 131_072, tie_word_embeddings=False),
    "Gemma 3 4B": ModelShape("gemma3_text", 262_208, 2560, 10240, 34, 8, 4, 256, 131_072, tie_word_embeddings=True),
    "Phi-3 mini": ModelShape("phi3", 32_064, 3072, 8192, 32, 32, 32, 96, 4096, tie_word_embeddings=False),
    "Qwen3-30B-A3B, 12 layers": ModelShape("qwen3_moe", 151_936, 2048, 6144, 12, 32, 4, 128, 40_960, False),
    HYBRID: ModelShape("qwen3_5_text", 248_320, 1024, 3584, 24, 8, 2, 256, 262_144, tie_word_embeddings=True),
}
_OWN_SETTINGS: dict[str, dict[str, Any]] = {  # by model type
    "gemma3_text": {"sliding_window": 1024},
    "qwen3_moe": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "qwen3_5_text": {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
}


class RequestShape(NamedTuple):
    """One request. Unless its workload runs to an EOS, all sides make exactly `new_tokens` tokens."""

    strategy: HFStrategy
    prompt_length: int
    new_tokens: int

    @property
    def rows(self) -> int:
        return self.strategy.bounds(self.new_tokens).rows


@dataclass(frozen=True)
class Workload:
    description: str
    requests: Sequence[RequestShape]
    sizes: tuple[str, ...] = ()  # the random models that it runs on; none: the configured model, on text
    options: Mapping[str, Any] = field(default_factory=dict)
    hf_batch: int | None = None  # HF's best batch size, if it should not get all the requests of a kind at once
    hf_compiles: bool = False  # also try HF's static cache, with which it compiles all but beam search
    hf_repeats: int | None = None  # fewer timings of a very slow peer
    model: str | None = None  # in place of the configured one
    template: str | None = None  # each request is then a line of the text in this, and runs to its EOS
    backend: Literal["paged", "reference"] = "paged"

    @property
    def is_uniform(self) -> bool:
        return len(set(self.requests)) == 1


@dataclass(frozen=True)
class Task:
    """A workload on one model's token ids."""

    workload: Workload
    model: Any
    prompts: Sequence[list[int]]
    tokenizer: Any = None
    references: Sequence[Sequence[str]] = ()  # for each prompt, if its output is to be scored

    def min_new_tokens(self, new_tokens: int) -> int:
        """What holds a model with an EOS to its length. A line of text, or a workload that names an EOS, runs to it."""
        return 0 if self.workload.template or "eos_token_id" in self.workload.options else new_tokens


def uniform(name: str, strategy: HFStrategy, prompts: int, length: int, new: int, **more: Any) -> Workload:
    return Workload(f"{name}, {prompts} x {length}, {new} new", [RequestShape(strategy, length, new)] * prompts, **more)


def bad_words() -> list[list[int]]:
    """128 words of 1 to 4 tokens."""
    rng = random.Random(5)
    return [rng.choices(range(VOCAB), k=rng.randint(1, 4)) for _ in range(128)]


def ragged(seed: int) -> list[RequestShape]:
    """Work as it really comes: the requests take turns at four strategies, each with lengths of its own."""
    rng = random.Random(seed)

    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    turns: list[HFStrategy] = [BeamHF(4), BeamHF(4), Sampling(top_p=0.9), Greedy()]
    return [RequestShape(strategy, log_uniform(16, 1024), log_uniform(16, 256)) for strategy in turns * 64]


_MIXED = Workload("128 beam 4, 64 sampling and 64 greedy, ragged", ragged(7), ("1B",), hf_batch=64, hf_repeats=1)
_SEARCHES = [request for request in _MIXED.requests if not isinstance(request.strategy, Sampling)]

WORKLOADS = {
    "G1": uniform("beam 4", BeamHF(4), 1, 512, 64, sizes=SIZES),
    "G2": uniform("beam 4", BeamHF(4), 32, 512, 128, sizes=SIZES),
    "G3": uniform("beam 32", BeamHF(32), 4, 2048, 64, sizes=("1B", "8B")),
    "G4": uniform("16 samples, top-p 0.9", Sampling(16, top_p=0.9), 16, 512, 128, sizes=("1B", "8B"), hf_compiles=True),
    "G5": uniform(
        "beam 4, 128 bad words, no repeated 3-gram",
        BeamHF(4),
        32,
        512,
        64,
        sizes=("1B",),
        options={"bad_words_ids": bad_words(), "no_repeat_ngram_size": 3},
    ),
    "G6": uniform("greedy", Greedy(), 1, 512, 64, sizes=("1B", "8B"), hf_compiles=True),
    "G7": _MIXED,
    "G7-search": replace(_MIXED, description="G7 without its sampling", requests=_SEARCHES),
    "R1": uniform("beam 4", BeamHF(4), 32, 512, 128, sizes=(HYBRID,), hf_repeats=1),
    "C1": uniform("beam 4", BeamHF(4), 8, 128, 32),
    "C2": uniform("beam 8", BeamHF(8), 2, 512, 32),
    "C3": uniform("greedy", Greedy(), 1, 128, 32),
    "C4": Workload(
        "beam 4, 64 lines, at most 96 new",
        [RequestShape(BeamHF(4), 0, 96)] * 64,
        hf_batch=16,
        model="google-t5/t5-small",
        template="translate English to German: {}",
    ),
    "C5": uniform("8 samples on the reference backend", Sampling(8), 4, 128, 64, backend="reference"),
}


def random_model(name: str, device: torch.device) -> Any:
    """One of `SHAPES` in bfloat16, with random weights and no EOS. With "-nf4" after its name, it is in 4 bits."""
    if name.endswith("-nf4"):
        return _in_4_bits(random_model(name.removesuffix("-nf4"), device))
    settings = SHAPES[name]._asdict() | _OWN_SETTINGS.get(SHAPES[name].model_type, {})
    config = AutoConfig.for_model(**settings, bos_token_id=None, eos_token_id=None)
    torch.cuda.empty_cache()  # or the weights would pin the large blocks that an earlier workload left
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _in_4_bits(model: Any) -> Any:
    """By transformers' own quantiser, as if the weights came from a checkpoint.

    Those that stay as they are come from the host, so that they fill the block which transformers reserves for a model.
    """
    weights = {name: weight if "_proj" in name else weight.cpu() for name, weight in model.state_dict().items()}
    return type(model).from_pretrained(
        None,
        config=model.config,
        state_dict=weights,
        use_kernels=False,
        dtype=model.dtype,
        device_map={"": model.device},
        quantization_config=resolve_quantization("nf4", model.dtype),
    )


def check_growable(tokenizer: Any) -> None:
    if not (tokenizer is not None and tokenizer.is_fast and isinstance(tokenizer.backend_tokenizer.model, BPE)):
        raise ValueError("model.name must have a BPE tokenizer, for the workloads that read text")
    if tokenizer.eos_token is None:
        raise ValueError("model.name must have a tokenizer with an EOS, for the workloads that read text")


def grown(tokenizer: Any, size: int) -> Any:
    """A BPE tokenizer with `size` tokens. The new ones are random pairs of its own, and only a model writes them."""
    stored, vocab = json.loads(tokenizer.backend_tokenizer.to_str()), tokenizer.get_vocab()
    if len(vocab) > size:
        raise ValueError(f"model.name has a tokenizer of {len(vocab)} tokens, and the benchmark's model only {size}")
    pieces, rng = sorted(vocab.keys() - tokenizer.get_added_vocab().keys()), random.Random(0)
    while len(vocab) < size:
        vocab.setdefault(piece := rng.choice(pieces) + rng.choice(pieces), len(vocab))
        pieces += [piece] * (len(pieces) ** 2 < 2 * size)  # too few tokens have too few pairs
    stored["model"]["vocab"] = vocab
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(stored)), eos_token=tokenizer.eos_token
    )


def random_stream(model: Any) -> list[int]:
    return random.Random(0).choices(range(model.config.vocab_size), k=100_000)


def prompts_for(workload: Workload, stream: Sequence[int]) -> list[list[int]]:
    """Consecutive pieces of `stream`, which starts again when it runs out."""
    tokens = itertools.cycle(stream)
    return [list(itertools.islice(tokens, request.prompt_length)) for request in workload.requests]


def random_task(workload: Workload, model: Any) -> Task:
    return Task(workload, model, prompts_for(workload, random_stream(model)))


def hf_cache_tokens(workload: Workload) -> int | None:
    """What HF's cache holds at the end of a batch of equal requests: all but the last token of every row."""
    if not workload.is_uniform or workload.template:
        return None
    return sum(request.rows * (request.prompt_length + request.new_tokens - 1) for request in workload.requests)


class _Sizes(NamedTuple):
    """Numbers of values."""

    body: int  # the weights but for the embeddings and the head
    head: int
    attention: int  # times a prompt's length squared, the FLOPs of its causal attention
    cache_entry: int
    state: int  # of a row in the layers with the delta rule; by its bytes, as so many values of the model's dtype


def _sizes(model: Any) -> _Sizes:
    config, head = model.config, model.get_output_embeddings().weight
    tables = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)} | {id(head)}
    body = sum(parameter.numel() for parameter in model.parameters() if id(parameter) not in tables)
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    recurrent = (getattr(config, "layer_types", None) or []).count("linear_attention")
    per_head = 2 * (config.num_hidden_layers - recurrent) * head_dim
    kv_heads = getattr(config, "num_key_value_heads", heads)
    state = recurrent * _delta_state(config, model.dtype) if hasattr(config, "linear_key_head_dim") else 0
    return _Sizes(body, head.numel(), attention=per_head * heads, cache_entry=per_head * kv_heads, state=state)


def _delta_state(config: Any, dtype: torch.dtype) -> int:
    """A matrix for each head, and the convolution's earlier inputs."""
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    matrices = values * config.linear_key_head_dim * torch.float32.itemsize // dtype.itemsize
    return matrices + (config.linear_conv_kernel_dim - 1) * (2 * keys + values)


def cache_bytes(model: Any, tokens: int, states: int) -> int:
    """The keys and values of so many tokens, and the recurrent states of so many rows."""
    sizes = _sizes(model)
    return (tokens * sizes.cache_entry + states * sizes.state) * model.dtype.itemsize


class _Step(NamedTuple):
    values_read: int
    rows: int


def _steps(workload: Workload, sizes: _Sizes, sample_lengths: Sequence[Sequence[int]] | None = None) -> Iterator[_Step]:
    """Each step after the prefill.

    A search's beams are taken to share all their generated tokens, and samples none, so no exact method reads less.
    Each row's recurrent state is read once and written once.
    """
    requests = workload.requests
    paths = sample_lengths or [[request.new_tokens] * getattr(request.strategy, "n", 1) for request in requests]
    for step in range(1, max(map(max, paths))):
        entries = rows = 0
        for request, lengths in zip(requests, paths, strict=True):
            if running := sum(length > step for length in lengths):
                entries += request.prompt_length + step * running
                rows += request.rows * running // len(lengths)
        yield _Step(sizes.body + sizes.head + sizes.cache_entry * entries + 2 * sizes.state * rows, rows)


def floor_seconds(
    workload: Workload, model: Any, limits: DeviceLimits, sample_lengths: Sequence[Sequence[int]] | None = None
) -> float:
    """Prefill at the matmul rate; then each step does its reads, or its matmuls if they are slower.

    `sample_lengths` says for each request where its samples ended; by default all run to the limit.
    """
    sizes, lengths = _sizes(model), [request.prompt_length for request in workload.requests]
    prefill_flops = sum(2 * sizes.body * length + sizes.attention * length**2 for length in lengths)

    def seconds(step: _Step) -> float:
        reads = step.values_read * model.dtype.itemsize / limits.bytes_per_second
        matmuls = 2 * (sizes.body + sizes.head) * step.rows / limits.flops_per_second
        return max(reads, matmuls)

    return prefill_flops / limits.flops_per_second + sum(map(seconds, _steps(workload, sizes, sample_lengths)))


def bytes_read(workload: Workload, model: Any) -> int:
    """The least in a whole call: the weights once for the prefill, and then what each step must read."""
    sizes = _sizes(model)
    in_steps = sum(step.values_read for step in _steps(workload, sizes))
    return (sizes.body + sizes.head + in_steps) * model.dtype.itemsize
