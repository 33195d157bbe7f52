"""The small random model, with its tokenizer, on which a strategy is checked when no other is given."""

import os
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoConfig, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from decodelab.engine.models import support
from decodelab.engine.models.loading import load_tokenizer

# Among a few likely tokens, lines and outputs end often and beams compete. Words that a strategy forces are not there.
_LIKELY, _ADVANTAGE = "0123456 \n", 12.0
_BYTES = 256


def random_model(second: Any, tokenizer: Any, layers: int) -> tuple[Any, Any]:
    """A model on the CPU, and its tokenizer. They have the tokens of `second`, a model or its name, and of `tokenizer`.

    Without either, the tokens are an EOS and the 256 bytes.
    """
    name = second if isinstance(second, str | os.PathLike) else getattr(second, "name_or_path", "")
    tokenizer = load_tokenizer(name, None) if tokenizer is None and name else tokenizer
    if second is None:
        vocab = 1 + _BYTES if tokenizer is None else len(tokenizer)
    else:
        vocab = support.vocab_size(
            AutoConfig.from_pretrained(name, trust_remote_code=False) if second is name else second.config
        )
    tokenizer = _byte_tokenizer(vocab) if tokenizer is None else tokenizer

    eos = tokenizer.eos_token_id or 0
    config = LlamaConfig(
        vocab_size=vocab,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=layers,
        num_attention_heads=2,
        initializer_range=0.25,  # with less it would repeat one token, and hide every fault
        bos_token_id=None,
        eos_token_id=eos,
    )
    with torch.random.fork_rng([]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = LlamaForCausalLM(config).float().eval()
        bias = torch.zeros(vocab, dtype=torch.float32)
        bias[[eos, *(id for one in _LIKELY for id in tokenizer.encode(one, add_special_tokens=False))]] = _ADVANTAGE
        model.lm_head.bias = torch.nn.Parameter(bias)
    return model, tokenizer


def _byte_tokenizer(size: int) -> Any:
    """With too few ids for all the bytes, it skips those that it lacks."""
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((likely, _),) = split.pre_tokenize_str(_LIKELY)
    pieces = list(dict.fromkeys(["<eos>", *likely, *sorted(pre_tokenizers.ByteLevel.alphabet())]))[:size]
    core = Tokenizer(BPE({piece: id for id, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = split, decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content + '\n' }}{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", chat_template=template)
