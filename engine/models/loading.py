"""Loading a model and its tokenizer by name."""

import importlib.util
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForSpeechSeq2Seq,
    AutoModelForTokenClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
)
from transformers.utils import has_file
from transformers.utils.logging import disable_progress_bar
from transformers.utils.quantization_config import QuantizationConfigMixin

from decodelab.engine.architectures import whisper
from decodelab.engine.base import checks
from decodelab.engine.models.support import check_paged, check_shardable, unshardable

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_QUANTISERS = ("bitsandbytes", "torchao")  # each has an extra
_TRUST = "pass trust_remote_code=True (in a config, model.trust_remote_code=true)"


def resolve_device(device: str | torch.device | None) -> torch.device:
    """None is the GPU if there is one."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise ValueError(f"device must be cpu, cuda or cuda:N, not {device!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {device} is not available: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device(device)


def resolve_dtype(dtype: str | torch.dtype) -> torch.dtype | Literal["auto"]:
    name = str(dtype).removeprefix("torch.")
    if name not in (*_DTYPES, "auto"):
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)} or auto, not {dtype!r}")
    return _DTYPES.get(name, "auto")


def resolve_quantization(given: object, dtype: torch.dtype | Literal["auto"]) -> Any:
    """One of transformers' configs, or None. bitsandbytes' two usual ones have names."""
    if given == "nf4":
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16 if dtype == "auto" else dtype,
        )
    if given == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    if not isinstance(given, QuantizationConfigMixin | None):
        raise ValueError(f"quantization_config must be nf4, int8 or one of transformers' configs, not {given!r}")
    return given


def _auto_dtype(stated: torch.dtype | None, device: torch.device) -> torch.dtype | Literal["auto"]:
    """The checkpoint's own on a GPU that has it. Where its config states none, transformers looks at the weights."""
    if device.type == "cpu":
        return torch.float32
    has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    if stated == torch.float16 or (has_bfloat16 and stated in (torch.bfloat16, None)):
        return stated or "auto"
    return torch.float32


def load_model(
    name: str | os.PathLike[str],
    dtype: str | torch.dtype,
    device: str | torch.device | None,
    revision: str | None,
    paged: bool = True,
    *,
    trust_remote_code: bool = False,
    quantization_config: Any = None,
    tensor_parallel: int = 1,
) -> Any:
    dtype, device = resolve_dtype(dtype), resolve_device(device)
    # Given None, transformers would ask on standard input.
    source = {"revision": revision, "trust_remote_code": checks.boolean("trust_remote_code", trust_remote_code)}
    config = _load_config(name, source)
    if paged:
        check_paged(config)  # before any weights are downloaded
    dtype = _auto_dtype(config.dtype, device) if dtype == "auto" else dtype
    placed = _quantising(name, config, resolve_quantization(quantization_config, dtype), device)
    if checks.integer("tensor_parallel", tensor_parallel, 1) > 1:
        if placed:
            raise unshardable("it is quantised")
        placed = _sharding(config, tensor_parallel, device)
    model = _load_weights(_auto_class(config), name, config, dtype, source | placed)
    return model if placed else model.to(device)


def launched_ranks() -> int:
    """How many processes torchrun, or a launcher like it, has started together with this one."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if {"WORLD_SIZE", "RANK", "LOCAL_RANK"} <= os.environ.keys() else 1


def check_launched(key: str, ranks: int) -> None:
    if (launched := launched_ranks()) != ranks:
        raise ValueError(
            f"{key} is {ranks}, and the number of processes is {launched}. To split a model over N of them, start the "
            f"program with torchrun --nproc-per-node N, and give it {key}=N"
        )


def check_splittable(name: str, revision: str | None, trusted: bool, ranks: int, device: str | None) -> None:
    """What loading with `tensor_parallel` would refuse before it reads any weight. One rank can ask that alone."""
    _sharding(_load_config(name, {"revision": revision, "trust_remote_code": trusted}), ranks, resolve_device(device))


def _sharding(config: Any, ranks: int, device: torch.device) -> dict[str, Any]:
    """The arguments for a model that is to be split. transformers puts each rank on the GPU of its number."""
    from transformers.distributed import DistributedConfig

    check_shardable(config, config.get_text_config().base_model_tp_plan, ranks)
    check_launched("tensor_parallel", ranks)
    kind = (torch.accelerator.current_accelerator() or torch.device("cpu")).type
    if device != torch.device(kind):
        raise ValueError(f"with this build of torch, tensor_parallel={ranks} needs the device {kind}, not {device}")
    if kind == "cuda":
        resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
    if int(os.environ.get("RANK", 0)):
        disable_progress_bar()
    return {"distributed_config": DistributedConfig(tp_size=ranks)}


def _quantising(name: str | os.PathLike[str], config: Any, wanted: Any, device: torch.device) -> dict[str, Any]:
    """The arguments for a model that is quantised, or is to be. Its weights go straight to their device."""
    shipped = getattr(config, "quantization_config", None)
    shipped = shipped or getattr(config.get_text_config(), "quantization_config", None)
    if shipped and wanted is not None:  # transformers would only warn
        raise ValueError(f"the model {str(name)!r} is quantised already, so it has no use for quantization_config")
    if not shipped and wanted is None:
        return {}
    method = shipped.get("quant_method", "bitsandbytes") if shipped else wanted.quant_method
    for package in _QUANTISERS:
        if method == package and importlib.util.find_spec(package) is None:
            raise ImportError(f"quantised weights need {package}: install decodelab with the extra [{package}]")
    return {"device_map": {"": device}} | ({} if shipped else {"quantization_config": wanted})


def _auto_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return AutoModelForSpeechSeq2Seq if whisper.hears(config) else AutoModelForSeq2SeqLM
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def load_classifier(name: str | os.PathLike[str]) -> Any:
    """A sequence- or token-classification model, in float32, on the GPU if there is one."""
    source = {"trust_remote_code": False}
    config = _load_config(name, source, "load it with transformers, and pass the model itself")
    saved = (config.architectures or ["ForSequenceClassification"])[0]  # a missing head is then noticed below
    if saved.endswith("ForTokenClassification"):
        kind: Any = AutoModelForTokenClassification
    elif saved.endswith("ForSequenceClassification"):
        kind = AutoModelForSequenceClassification
    else:
        raise ValueError(f"{str(name)!r} holds a {saved}, which is not a sequence- or token-classification model")
    return _load_weights(kind, name, config, torch.float32, source).to(resolve_device(None))


def _load_config(name: str | os.PathLike[str], source: Mapping[str, Any], remedy: str = _TRUST) -> Any:
    try:
        return AutoConfig.from_pretrained(name, **source)
    except (OSError, ValueError) as error:
        _refuse_untrusted("config", name, error, remedy)
        where = "the folder holds no usable config.json" if Path(name).is_dir() else "no such folder or hub model"
        raise OSError(f"cannot load the model {str(name)!r}: {where} ({str(error).splitlines()[0]})") from error


def _load_weights(kind: Any, name: str | os.PathLike[str], config: Any, dtype: Any, source: Mapping[str, Any]) -> Any:
    with _reading("weights", name):
        # With the package `kernels`, transformers would fetch code from the Hub, which the engine could not fuse.
        settings = {"config": config, "dtype": dtype, "use_kernels": False, "output_loading_info": True}
        model, report = kind.from_pretrained(name, **settings, **source)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the model {str(name)!r} lacks weights, which would be random: {', '.join(missing):.200}")
    return model


def load_adapter(model: Any, name: str | os.PathLike[str]) -> Any:
    """`model` inside PEFT's wrapper, with which the caller can switch the adapter off or load another."""
    try:
        from peft import PeftConfig, PeftModel, load_peft_weights
    except ImportError as error:
        raise ImportError("adapter= needs PEFT: install decodelab with the extra [peft]") from error
    with _reading("adapter", name), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")  # they would be random
        config = PeftConfig.from_pretrained(os.fspath(name))
        _resize_vocabulary(model, config, load_peft_weights(os.fspath(name), device="cpu"))
        return PeftModel.from_pretrained(model, os.fspath(name), config=config).eval()


def _resize_vocabulary(model: Any, adapter: Any, weights: Mapping[str, torch.Tensor]) -> None:
    """To the size at which the adapter was tuned. Its tokenizer cannot tell, since embeddings are often padded."""
    embeddings = model.get_input_embeddings(), model.get_output_embeddings()
    size, indices = len(embeddings[0].weight), getattr(adapter, "trainable_token_indices", None) or []
    # The rows that the adapter brings for each matrix; tied embeddings are one matrix.
    saved: dict[torch.Tensor, int] = {}
    trained: dict[torch.Tensor, set[int]] = {module.weight: set() for module in embeddings}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.nn.Embedding | torch.nn.Linear) and module.weight in trained:
            whole = re.compile(rf"base_model\.model\.{re.escape(path)}(\.token_adapter)?(\.base_layer)?\.weight")
            for key in filter(whole.fullmatch, weights):
                saved[module.weight] = len(weights[key])
            if isinstance(indices, Mapping):
                trained[module.weight].update(*(own for layer, own in indices.items() if path.endswith(layer)))
            elif module is embeddings[0]:
                trained[module.weight].update(indices)
    tuned = max(saved.values(), default=max(size, *(max(own, default=0) + 1 for own in trained.values())))
    if any(matrix not in saved and not own.issuperset(range(size, tuned)) for matrix, own in trained.items()):
        raise ValueError(
            f"it was tuned with {tuned} tokens where the model has {size}, and lacks some of their embeddings, which "
            "would be random; save it with save_embedding_layers=True"
        )
    if tuned != size:
        model.resize_token_embeddings(tuned, mean_resizing=False)


def has_tokenizer(name: str | os.PathLike[str]) -> bool:
    """Whether one was saved in this folder or hub repository."""
    return has_file(name, "tokenizer_config.json")


def load_tokenizer(name: str | os.PathLike[str], revision: str | None, *, trust_remote_code: bool = False) -> Any:
    """None for a folder that holds no tokenizer; transformers would make up an empty one."""
    if Path(name).is_dir() and not any([*Path(name).glob("tokenizer*"), *Path(name).glob("vocab*")]):
        return None
    trust_remote_code = checks.boolean("trust_remote_code", trust_remote_code)
    with _reading("tokenizer", name):
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)


def load_processor(model: Any, *, trust_remote_code: bool = False) -> Any:
    """What turns images or audio into the model's inputs, from where the model was loaded."""
    from transformers import AutoProcessor  # it imports much that text has no use for

    if not (name := model.name_or_path):
        raise ValueError("images and audio need the model's processor: Engine(model, processor)")
    revision = getattr(model.config, "_commit_hash", None)
    with _reading("processor", name):
        processor = AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    if not hasattr(processor, "tokenizer"):
        raise OSError(f"{name!r} holds no processor for images or audio; pass one, as in Engine(model, processor)")
    return processor


def _refuse_untrusted(part: str, name: str | os.PathLike[str], error: Exception, remedy: str = _TRUST) -> None:
    """transformers has no class for this refusal, but names the argument in it."""
    if isinstance(error, ValueError) and "trust_remote_code" in str(error):
        raise OSError(
            f"cannot load the {part} of {str(name)!r} without running the Python code that comes with it. If you trust "
            f"that code, {remedy}"
        ) from error


@contextmanager
def _reading(part: str, name: str | os.PathLike[str]) -> Iterator[None]:
    """A damaged file raises whatever its parser likes."""
    try:
        yield
    except Exception as error:
        _refuse_untrusted(part, name, error)
        raise OSError(f"cannot load the {part} of {str(name)!r}: {type(error).__name__}: {error}") from error
