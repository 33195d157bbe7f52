"""A model made from a table of probabilities, for cases that can be worked by hand."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from decodelab.engine.base import checks
from decodelab.kernels.sizes import power_of_two

EOS, UNKNOWN = "<eos>", "<unk>"
_POSITIONS = 256
_SHARPNESS = 64  # of attention; 2 * _SHARPNESS * _POSITIONS ** 2 is still exact in float32
_NEVER = -200.0  # stands for log 0 in a matmul, where 0 * -inf would be NaN

Context = tuple[str, ...]


def toy_model(table: Mapping[str, Mapping[str, float]]) -> tuple[Any, Any]:
    """A model and its tokenizer, as in `Engine(*toy_model({"the": {"cat": 0.6, "dog": 0.4}}))`.

    Each word is a token. A key is a context of any number of words, and the next word follows the longest one that
    the text ends with. Where none fits, "<eos>" comes.
    """
    rows = {(): {EOS: 1.0}} | _checked(table)
    words = {word for context, row in rows.items() for word in (*context, *row)} - {EOS, UNKNOWN}
    ids = {word: id for id, word in enumerate([EOS, *sorted(words), UNKNOWN])}
    core = Tokenizer(WordLevel(ids, UNKNOWN))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    logprobs = torch.tensor([[row.get(word, 0.0) for word in ids] for row in rows.values()], device="cpu").log()
    model = _wired([tuple(ids[word] for word in context) for context in rows], logprobs)
    return model, PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=EOS, unk_token=UNKNOWN, outputs_stand_alone=True
    )


def _checked(table: object) -> dict[Context, dict[str, float]]:
    if not isinstance(table, Mapping):
        raise TypeError(f"table must map each context to its next words' probabilities, not {table!r:.60}")
    rows = {}
    for text, row in table.items():
        if not isinstance(text, str) or not isinstance(row, Mapping):
            raise TypeError(f"table must map text to {{word: probability}}, and maps {text!r:.60} to {row!r:.60}")
        if (context := tuple(text.split())) in rows:
            raise ValueError(f"the table has the context {' '.join(context)!r} twice")
        for word in row:
            if not isinstance(word, str) or word.split() != [word]:
                raise ValueError(f"what follows {text!r} must be one word without spaces, not {word!r}")
        rows[context] = {w: checks.within(f"the probability of {w!r} after {text!r}", p, 0, 1) for w, p in row.items()}
        if abs((total := math.fsum(rows[context].values())) - 1) > 1e-6:
            raise ValueError(f"the probabilities after {text!r} add up to {total:.7g}, not 1")
    return rows


@torch.no_grad()
def _wired(contexts: list[tuple[int, ...]], logprobs: Tensor) -> Any:
    """One layer of GPT-2 without its norms, with weights set so that it looks up `logprobs` [contexts, vocab].

    Being a real transformer, it needs nothing special of the engine, and HF's `generate` runs it too.
    """
    order, vocab = max(1, *map(len, contexts)), logprobs.shape[1]
    # The residual stream: the last `order` tokens, whether each exists, the position and its square, the context found.
    sizes = [order * vocab, order, 2, len(contexts)]
    recent, exists, place, found = torch.arange(sum(sizes), device="cpu").split(sizes)
    recent, dim = recent.view(order, vocab), power_of_two(max(16, vocab))
    heads = max(order, math.ceil(sum(sizes) / dim))
    config = GPT2Config(
        vocab_size=vocab,
        n_positions=_POSITIONS,
        n_embd=heads * dim,
        n_head=heads,
        n_layer=1,
        n_inner=len(contexts),
        activation_function="relu",
        scale_attn_weights=False,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=0,
    )
    with torch.random.fork_rng([]), torch.device("cpu"):
        model = GPT2LMHeadModel(config).float().eval()
    body, (block,) = model.transformer, model.transformer.h
    body.ln_f, block.ln_1, block.ln_2 = nn.Identity(), nn.Identity(), nn.Identity()
    for parameter in model.parameters():
        parameter.zero_()

    token, position = torch.arange(vocab, device="cpu"), torch.arange(_POSITIONS, device="cpu").float()
    body.wte.weight[token, recent[0]] = 1
    body.wpe.weight[:, exists] = (position[:, None] >= position[:order]).float()
    body.wpe.weight[:, place] = torch.stack([position, position**2], 1)

    # At position i, head k scores position j by 2 (i - k) j - j², which peaks at i - k, and copies that token.
    query, key, value = block.attn.c_attn.weight.view(-1, 3, heads, dim).unbind(1)
    for k in range(1, order):
        query[place[0], k, 0] = 2 * _SHARPNESS
        query[exists[0], k, 0], query[exists[0], k, 1] = -2 * k * _SHARPNESS, -_SHARPNESS
        key[place[0], k, 0] = key[place[1], k, 1] = 1
        value[recent[0], k, token] = block.attn.c_proj.weight[k * dim + token, recent[k]] = 1

    # A neuron fires if the text ends with its context, and cancels the next shorter one, which then fires too.
    for neuron, context in enumerate(contexts):
        needs = [int(recent[k, id]) for k, id in enumerate(reversed(context))] + exists[: len(context)].tolist()
        block.mlp.c_fc.weight[needs, neuron], block.mlp.c_fc.bias[neuron] = 1, 1 - len(needs)
        block.mlp.c_proj.weight[neuron, found[neuron]] = 1
        if context:
            shorter = next(context[cut:] for cut in range(1, len(context) + 1) if context[cut:] in contexts)
            block.mlp.c_proj.weight[neuron, found[contexts.index(shorter)]] = -1

    model.lm_head.weight[:, found] = logprobs.T.clamp(min=_NEVER)
    model.lm_head = nn.Sequential(linear := model.lm_head, nn.Threshold(0.75 * _NEVER, -math.inf))
    model.lm_head.weight = linear.weight  # where its readers look for it
    return model
