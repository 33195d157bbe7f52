"""The tensors given to `model.generate`: the prompts, their padding, and other inputs of the model."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from decodelab.engine.architectures.whisper import hears
from decodelab.engine.base import checks
from decodelab.engine.inputs.media import Media
from decodelab.engine.models import support
from decodelab.hf import settings as hf_settings


class Padded(NamedTuple):
    ids: Tensor  # [batch, length], where the caller had them
    padding: Tensor  # [batch, length], on the CPU


class Batch(NamedTuple):
    inputs: Padded  # what an encoder reads, or a causal model's prompts
    decoder: Padded  # what HF's sequences begin with: the decoder's prompts, or the inputs again
    media: Media | None


def read(model: Any, settings: Mapping[str, Any], media: Media | None) -> Batch:
    has_encoder, vocab = model.config.is_encoder_decoder, model.config.get_text_config().vocab_size
    given = settings["input_ids"] if "input_ids" in settings else _only_bos(settings, model.device)
    ids, mask = checked_ids("input_ids", given, vocab), settings.get("attention_mask")
    pad = hf_settings.special_ids(settings, "pad_token_id")
    if mask is None and not has_encoder and pad and pad[0] not in hf_settings.special_ids(settings, "eos_token_id"):
        mask = ids != pad[0]
    inputs = Padded(ids, padding_of("attention_mask", mask, ids))
    if media is None or media.kind != "images":  # the engine sees for itself what they do to an image's tokens
        _check_token_types(model, settings.get("token_type_ids"))
    else:
        media.load = partial(dict, media.load(), attention_mask=(~inputs.padding).long())
    if has_encoder:
        if "position_ids" in settings:
            raise ValueError("position_ids is for causal models, and this one is an encoder-decoder")
        return Batch(inputs, _decoder_prompts(model, settings, ids), media)
    for name in ("decoder_input_ids", "decoder_attention_mask"):
        if name in settings:
            raise ValueError(f"{name} is for encoder-decoders, and this model has no encoder")
    _check_left_padded(inputs.padding)
    _check_positions(settings.get("position_ids"), inputs.padding)
    has_ids = media is None or media.has_ids
    return Batch(inputs, inputs if has_ids else Padded(ids[:, :0], inputs.padding[:, :0]), media)


def checked_ids(name: str, ids: Any, vocab: int) -> Tensor:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be a tensor of integers, not {getattr(ids, 'dtype', type(ids).__name__)}")
    if ids.ndim != 2 or not ids.numel():
        raise ValueError(f"{name} must have the shape [batch, length] and not be empty; it has {list(ids.shape)}")
    for row, place in ((ids < 0) | (ids >= vocab)).nonzero()[:1].tolist():
        raise ValueError(f"row {row} of {name} holds {ids[row, place]}, outside the vocabulary (0 to {vocab - 1})")
    return ids.long()


def padding_of(name: str, mask: Any, ids: Tensor) -> Tensor:
    if mask is None:
        return torch.zeros(ids.shape, dtype=torch.bool, device="cpu")
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise ValueError(f"{name} must be a tensor of its ids' shape, {list(ids.shape)}")
    return mask.cpu() == 0


def _only_bos(settings: Mapping[str, Any], device: torch.device) -> Tensor:
    """As in HF, any other tensor tells the size of the batch."""
    if "bos_token_id" not in settings:
        raise ValueError("input_ids is needed, since there is no bos_token_id to start from")
    others = [settings.get(name) for name in hf_settings.MODEL_INPUTS]
    size = next((len(other) for other in others if isinstance(other, Tensor)), 1)
    return torch.full((size, 1), settings["bos_token_id"], device=device)


def _decoder_prompts(model: Any, settings: Mapping[str, Any], sources: Tensor) -> Padded:
    vocab, start = support.vocab_size(model.config), _start_tokens(settings, sources)
    ids = checked_ids("decoder_start_token_id", start, vocab)
    if "decoder_input_ids" in settings:
        ids = checked_ids("decoder_input_ids", settings["decoder_input_ids"], vocab).to(sources.device)
    if len(ids) != len(sources):
        raise ValueError(f"decoder_input_ids has {len(ids)} rows, and input_ids {len(sources)}")
    mask = settings.get("decoder_attention_mask")
    # A data set's mask for its labels may come without the ids. If it hides nothing, its length does not matter.
    padding = padding_of("decoder_attention_mask", None if isinstance(mask, Tensor) and mask.all() else mask, ids)
    if (ids[:, :1] != start).all() and not hears(model.config):  # HF adds the start token to every row, or to none
        ids, padding = torch.cat([start, ids], 1), torch.nn.functional.pad(padding, (1, 0))
    # The engine leaves padding out, and HF's decoders count it among their positions.
    relative = not hasattr(model.get_decoder(), "embed_positions")
    if padding.any() and not (relative and (padding[:, 1:] <= padding[:, :-1]).all() and not padding[:, -1].any()):
        raise ValueError(
            "not supported: a decoder_attention_mask with padding that would shift the decoder's positions; "
            "put decoder prompts of one length in each call"
        )
    return Padded(ids, padding)


def _start_tokens(settings: Mapping[str, Any], sources: Tensor) -> Tensor:
    """[batch, 1], from one id or one for each row."""
    name = "decoder_start_token_id"
    given = settings.get(name, settings.get("bos_token_id"))
    given = given.tolist() if hasattr(given, "tolist") else given
    each = given if isinstance(given, list | tuple) else [given] * len(sources)
    if len(each) != len(sources):
        raise ValueError(f"{name} must be one id, or a list of one for each of the {len(sources)} rows")
    return sources.new_tensor([[checks.integer(name, token, 0)] for token in each])


def _check_left_padded(padding: Tensor) -> None:
    for row in (padding[:, -1] & ~padding.all(1)).nonzero()[:1, 0].tolist():
        raise ValueError(f'row {row} of input_ids ends in padding; pad on the left (padding_side="left")')


def _check_positions(given: Any, padding: Tensor) -> None:
    if given is None:
        return
    counted = (~padding).cumsum(1) - 1
    fits = isinstance(given, Tensor) and given.shape in (padding.shape, (1, padding.shape[1]))
    if not fits or not ((given.cpu() == counted) | padding).all():
        raise ValueError("not supported: position_ids that do not count each row's unpadded tokens from 0")


def _check_token_types(model: Any, given: Any) -> None:
    if given is None:
        return
    if model.config.model_type == "gpt2":
        raise ValueError(
            "not supported: token_type_ids for GPT-2, which adds an embedding for them even if they are zeros; "
            "if they are not meant, tokenise with return_token_type_ids=False"
        )
    if torch.as_tensor(given).any():
        raise ValueError("not supported: token_type_ids other than zeros")
