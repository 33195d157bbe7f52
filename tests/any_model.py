"""A tiny random model of any type in transformers' auto mappings, made by shrinking its default config."""

import inspect
import re

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForSeq2SeqLM

VOCAB, LAYERS, CONTEXT = 64, 4, 128
REACH = 11  # of windows, chunks and indexers: more than a trial's paths, and much less than the tests' texts
_MOST_PARAMETERS = 20_000_000

# By the pattern of a setting's name; the first that fits counts. A setting that is None or 0 by default stays so.
_SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCAB,
    r"hidden_size|d_model|n_embd|n_embed|emb_dim|embedding_size|word_embed_proj_dim|embed_dim": 32,
    r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers": LAYERS,
    r"(\w+_)?(key_value|kv)_heads|kv_n_heads": 2,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"mamba_d_head|mamba_headdim|(mamba_d|ssm)_state(_size)?|state_size|(mamba_)?chunk_size|mamba_dt_rank": 8,
    r"mamba_d_ssm": 64,
    r"(mamba_)?n_groups|linear_num_key_heads|attn_layer_period": 2,
    r"linear_num_(value_)?heads": 4,
    r"attn_layer_offset": 1,
    r"index\w*_heads": 24,  # so that no two keys tie at a score of zero
    r"(\w+_)?attention_heads|n_heads?|num_heads": 4,
    r"(\w+_)?qk_(rope|nope)_head_dim|rotary_dim": 4,
    r"global_head_dim": 16,
    r"\w*head_dim|d_kv|kv_channels|hidden_size_per_layer_input|laurel_rank|query_pre_attn_scalar": 8,
    r"\w*lora_rank": 16,
    r"\w*intermediate_size\w*|\w*ffn_dim|d_ff|dff|n_inner|\w*ffn_hidden_size": 24,
    r"num_experts_per_tok|moe_topk|moe_k|moe_top_k|top_k_experts|zero_expert_num": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|window_size|attention_chunk_size|index_topk|floor_scale|attention_window": REACH,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": CONTEXT,
    r"relative_attention_num_buckets": 8,
    r"relative_attention_max_distance": REACH,
    r"max_window_layers|num_kv_shared_layers|sliding_window_pattern|no_rope_layer_interval": 2,
}
_ALWAYS = {"initializer_range": 0.3, "init_std": 0.3, "use_sliding_window": True, "is_decoder": True}
_ALWAYS |= {"tie_word_embeddings": False}  # a tied head would repeat the last token
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": 2}
_SHARED_KEYS = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
_OWN = {
    "gemma3n_text": _SHARED_KEYS,
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 16},
    **{kind: {"sliding_window": REACH} for kind in ("phimoe", "mixtral", "phi3", "starcoder2")},
    **{kind: {"head_dim": 8} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{kind: {"layer_types": ["conv", "full_attention"] * 2} for kind in ("lfm2", "lfm2_moe")},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "led": {"attention_window": 4},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
}


def any_config(kind, encoder_decoder=False, **changes):
    return _shrunk(CONFIG_MAPPING[kind], None, encoder_decoder, changes)


def _shrunk(kind, default, encoder_decoder, changes):
    default = default or kind()
    declared, settings = inspect.signature(kind.__init__).parameters, {}
    for name, value in vars(default).items():
        if name in kind.sub_configs and value is not None:
            settings[name] = _shrunk(type(value), value, encoder_decoder, {})
        elif name not in declared:
            continue
        elif name in _ALWAYS:
            settings[name] = _ALWAYS[name]
        elif re.search("token_(id|index)$", name) and value is not None:
            settings[name] = None if name.startswith("forced") else _TOKENS.get(name, VOCAB - 1)
        elif type(value) is int and value > 0 and (size := _size(name)):
            settings[name] = size
        elif isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", None):
            kinds = [one for i, one in enumerate(value) if one not in value[:i]]  # each kind of layer stays
            settings[name] = [_size(name) or one for one in (kinds * LAYERS)[:LAYERS]]
    if encoder_decoder:
        settings.pop("is_decoder", None)
        settings["decoder_start_token_id"] = 1
    if "kv_lora_rank" in settings:  # latent attention has a key for each head, and rotates a part of it
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 4} if "head_dim" in settings else {})
    if "sliding_window" in declared and "use_sliding_window" in declared:
        settings["sliding_window"] = REACH
        settings.pop("layer_types", None)
    return kind(**settings | _OWN.get(kind.model_type, {}) | changes)


def _size(name):
    return next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)


def any_model(kind, encoder_decoder=False, seed=0, **changes):
    auto = AutoModelForSeq2SeqLM if encoder_decoder else AutoModelForCausalLM
    with torch.device("meta"):
        size = auto.from_config(
            any_config(kind, encoder_decoder, **changes), attn_implementation="eager"
        ).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(seed)
    model = auto.from_config(any_config(kind, encoder_decoder, **changes), attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim <= 1 or not parameter.any():  # ones and zeros would hide their misuse
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.float().eval()
