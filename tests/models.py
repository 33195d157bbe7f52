"""Small models for the tests."""

import copy
import functools

import pytest
import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter's bfloat16 arithmetic is wrong, so kernels need a GPU for that dtype.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
FAMILIES = ["gpt2", "llama", "qwen2", "qwen3"]
VOCAB = 19  # so small that any EOS is likely


_EXPERTS = {"num_experts_per_tok": 2}
_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_BART = {"encoder_layers": 2, "decoder_layers": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 4}
_BART |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "init_std": 0.3, "forced_eos_token_id": None, "pad_token_id": 0}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 6}
_DELTA |= {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_SHARED_EXPERT = {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, **_EXPERTS}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 6, "mamba_n_groups": 2, "mamba_chunk_size": 8}
_OWN = {
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "tie_word_embeddings": False},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _SHARED_EXPERT,
    "qwen3_next": _DELTA | _SHARED_EXPERT,
    "mamba2": {"num_heads": 8, "state_size": 6, "n_groups": 2, "chunk_size": 8},
    "nemotron_h": {
        **{"num_hidden_layers": 4, "layers_block_type": ["mamba", "attention", "mlp", "mamba"], "chunk_size": 8},
        **{"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 6, "n_groups": 2},
    },
    "granitemoehybrid": {
        **{"num_hidden_layers": 3, "layer_types": _DELTA["layer_types"], "residual_multiplier": 0.7, **_MAMBA},
        **{"num_local_experts": 4, "shared_intermediate_size": 16, **_EXPERTS},
    },
    "falcon_h1": {"mamba_d_ssm": 64, **_MAMBA},
    "qwen2_moe": _SHARED_EXPERT,
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, **_EXPERTS},
    "mistral": {"sliding_window": 6},
    "mixtral": {"num_local_experts": 4, "sliding_window": None, **_EXPERTS},
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4, "tie_word_embeddings": False, **_MIXED},
    "gemma3_text": {"query_pre_attn_scalar": 4, "tie_word_embeddings": False, **_MIXED},
    "gpt_oss": {"num_local_experts": 4, "rope_parameters": {"rope_type": "default"}, **_EXPERTS, **_MIXED},
    "phi3": {"sliding_window": 9, "partial_rotary_factor": 0.5},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.3},
    "deepseek_v32": {
        **{
            "num_key_value_heads": 4,
            "q_lora_rank": 16,
            "kv_lora_rank": 16,
            "v_head_dim": 6,
            "first_k_dense_replace": 1,
        },
        **{"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "index_topk": 5, "index_head_dim": 8, "index_n_heads": 24},
        **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 16, **_EXPERTS},
    },
    "t5": {"d_kv": 8, "d_ff": 48, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 10},
    "bart": _BART,
    "marian": _BART | {"scale_embedding": True},
}
SEQ2SEQ = ["t5", "bart", "marian"]
RECURRENT = ["lfm2", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]
RECURRENT += ["mamba2", "nemotron_h", "granitemoehybrid", "falcon_h1"]


def tiny_config(family="llama", **changes):
    # A large initializer range keeps a random model from repeating one token.
    settings = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    settings |= {"max_position_embeddings": 256, "initializer_range": 0.3}
    settings |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    if family in SEQ2SEQ:
        settings |= {"decoder_start_token_id": 1, "num_decoder_layers": 2}
    elif family not in ("gpt2", "opt"):
        settings |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    return AutoConfig.for_model(family, **settings | _OWN.get(family, {}) | changes)


def tiny(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    kind = AutoModelForSeq2SeqLM if family in SEQ2SEQ else AutoModelForCausalLM
    model = kind.from_config(tiny_config(family, **changes), attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start at one and biases at zero, which would hide their misuse
                parameter.add_(0.2 * torch.randn_like(parameter))
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # a state would otherwise be forgotten within a token or two
                parameter.uniform_(-4, -1)
            elif name.endswith("dt_bias"):
                parameter.uniform_(-2, 0)
        if family == "t5":  # its tied head would repeat the last token
            model.lm_head.weight = torch.nn.Parameter(2 * torch.randn_like(model.lm_head.weight))
            for name, parameter in model.named_parameters():
                parameter.mul_(8 if "relative_attention_bias" in name else 1)
    return model.to(DEVICE).eval()


def blurred(model, noise=0.03):
    """A draft that agrees with `model` more often than not."""
    draft, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in draft.parameters():
            parameter.add_(noise * torch.randn(parameter.shape, generator=generator).to(parameter.device))
    return draft


def spoiled(model, token):
    """Its keys and logits are NaN from `token` on."""
    model.set_input_embeddings(torch.nn.Embedding.from_pretrained(model.get_input_embeddings().weight.clone()))
    model.get_input_embeddings().weight[token] = torch.nan
    return model


shared = functools.cache(tiny)
"""For tests that leave the model as it is."""


class _TableModel(LlamaForCausalLM):
    def forward(self, input_ids, position_ids=None, attention_mask=None, logits_to_keep=0, **kwargs):
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        output = super().forward(input_ids, attention_mask=attention_mask, position_ids=position_ids, **kwargs)
        logits = self.table[position_ids.clamp(max=len(self.table) - 1), input_ids]
        output.logits = logits[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]
        return output


def table_model(vocab, rows, otherwise=None):
    """A model whose next-token probabilities are `rows[position, last token]`, else `otherwise`, else uniform.

    In a key, `...` stands for every token.
    """
    model = _TableModel(tiny_config(vocab_size=vocab))
    table = torch.tensor(otherwise or [1 / vocab] * vocab).repeat(2 + max([0] + [p for p, _ in rows]), vocab, 1)
    for (position, token), probabilities in rows.items():
        table[position, token] = torch.tensor(probabilities)
    model.register_buffer("table", table.log())
    return model.to(DEVICE).eval()


def scripted_model(tokens, vocab=8):
    """After a prompt of one token, it most likely says `tokens`."""
    return table_model(
        vocab,
        {
            (i, ...): [0.93 if t == token else 0.07 / (vocab - 1) for t in range(vocab)]
            for i, token in enumerate(tokens)
        },
    )


def byte_tokenizer(chat=True):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(BPE({piece: i for i, piece in enumerate(["<end>", *alphabet])}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    if chat:
        tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[bot]"
    return tokenizer


def save_text_model(folder, chat=True):
    """A tiny model that takes any text, and ends now and then."""
    tokenizer = byte_tokenizer(chat)
    model = tiny(vocab_size=len(tokenizer), max_position_embeddings=1024, eos_token_id=list(range(0, 250, 25)))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
