"""Tiny models that hear and see, with their processors, and things for them to hear and see."""

import functools

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import pre_tokenizers

from tests.models import DEVICE, byte_tokenizer, tiny_config

RATE, SECONDS = 16000, 1  # of the tiny Whisper's window
LANGUAGES = "en", "fr", "de"
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endfor %}[bot]"
)


def _randomised(kind, config, seed):
    torch.manual_seed(seed)
    model = kind._from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.to(DEVICE).eval()


@functools.cache
def whisper_processor():
    special = ["endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe", "startofprev", "notimestamps"]
    special = [f"<|{name}|>" for name in special]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *special]
    tokenizer = hf.WhisperTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": special[1:]})
    extractor = hf.WhisperFeatureExtractor(8, RATE, hop_length=320, chunk_length=SECONDS, n_fft=640)
    return hf.WhisperProcessor(extractor, tokenizer)


def whisper_tokens(*names):
    return whisper_processor().tokenizer.convert_tokens_to_ids([f"<|{name}|>" for name in names])


def whisper(seed=0):
    """It says a few letters, and soon ends."""
    tokenizer = whisper_processor().tokenizer

    def token(name):
        return whisper_tokens(name)[0]

    ids = dict.fromkeys(("eos_token_id", "pad_token_id", "bos_token_id"), token("endoftext"))
    ids["decoder_start_token_id"] = token("startoftranscript")
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    config = hf.WhisperConfig(
        **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()},
        **{"vocab_size": len(tokenizer), "d_model": 32, "num_mel_bins": 8, "init_std": 0.3},
        **{"max_source_positions": 25, "max_target_positions": 24, "tie_word_embeddings": False},
        **{"begin_suppress_tokens": None, **ids},
    )
    model = _randomised(hf.WhisperForConditionalGeneration, config, seed)
    model.generation_config = hf.GenerationConfig(
        **ids,
        max_length=12,
        suppress_tokens=[i for i in range(len(tokenizer)) if not 64 <= i < 76 and i != ids["eos_token_id"]],
        begin_suppress_tokens=[64, ids["eos_token_id"]],
        is_multilingual=True,
        lang_to_id={f"<|{name}|>": token(name) for name in LANGUAGES},
        task_to_id={name: token(name) for name in ("transcribe", "translate")},
        no_timestamps_token_id=token("notimestamps"),
        forced_decoder_ids=[[1, None], [2, token("transcribe")]],
    )
    return model


def sound(seed, seconds=0.8, rate=RATE):
    """A few tones, each for a part of the time."""
    random, time = np.random.default_rng(seed), np.arange(int(seconds * rate)) / rate
    pitch = random.uniform(100, 6000, 4)[(4 * time / seconds).astype(int)]
    return (10.0 ** -random.uniform(0.3, 3) * np.sin(2 * np.pi * pitch * time)).astype(np.float32)


def features_of(*sounds):
    return whisper_processor()(list(sounds), sampling_rate=RATE, return_tensors="pt").input_features.to(DEVICE)


def picture(seed, size=(20, 14)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4}


@functools.cache
def vision_processor(family):
    tokenizer = byte_tokenizer(chat=False)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"], "pad_token": "<pad>"})
    tokenizer.padding_side = "left"
    if family == "llava":
        images = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
        strategy = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return hf.LlavaProcessor(images, tokenizer, patch_size=4, chat_template=TEMPLATE, **strategy)
    images = hf.Idefics3ImageProcessorPil(do_image_splitting=False, max_image_size={"longest_edge": 16})
    return hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)


def vision_model(family, seed=0, **changes):
    tokenizer = vision_processor(family).tokenizer
    text = tiny_config(**{"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id} | changes)
    image = tokenizer.convert_tokens_to_ids("<image>")
    if family == "llava":
        config = hf.LlavaConfig(
            vision_config=hf.CLIPVisionConfig(**_TOWER), text_config=text, image_token_id=image, vision_feature_layer=-1
        )
        model = _randomised(hf.LlavaForConditionalGeneration, config, seed)
    else:
        config = hf.Idefics3Config(vision_config=dict(_TOWER), text_config=text, image_token_id=image, pad_token_id=0)
        model = _randomised(hf.Idefics3ForConditionalGeneration, config, seed)
    model.generation_config = hf.GenerationConfig(eos_token_id=list(range(0, 250, 25)), pad_token_id=text.pad_token_id)
    return model


def asking(question, *images):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


def vision_inputs(processor, *chats):
    given = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    return processor.apply_chat_template(list(chats), **given, processor_kwargs={"padding": True}).to(DEVICE)


def hf_beams(model, inputs, strategy, **options):
    """(tokens, score) of each sequence that HF's usual `generate` returns for a batch of one. Greedy has no score."""
    search = {name: value for name, value in vars(strategy).items() if name != "sampling"}
    output = hf.GenerationMixin.generate(
        model, **inputs, **search, **options, return_dict_in_generate=True, output_scores=True
    )
    new = output.sequences[:, -len(output.scores) :] if "beam_indices" not in output else None
    if new is not None:
        return [(new[0].tolist(), None)]
    start, lengths = output.sequences.shape[1] - output.beam_indices.shape[1], (output.beam_indices >= 0).sum(1)
    rows = zip(output.sequences[:, start:].tolist(), lengths.tolist(), output.sequences_scores.tolist(), strict=True)
    return [(tokens[:length], score) for tokens, length, score in rows]
