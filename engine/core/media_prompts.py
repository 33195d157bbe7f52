"""The prompts of requests that have embeddings, audio or images: their token ids, and their media."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from decodelab.engine.architectures import whisper
from decodelab.engine.base.errors import BadPrompt
from decodelab.engine.inputs import media_files, prompts
from decodelab.engine.inputs.batch_row import BatchRow
from decodelab.engine.inputs.media import Kind, Media
from decodelab.engine.models.loading import load_processor
from decodelab.engine.runner.media_encoder import sees
from decodelab.engine.scheduling.job import OpenRequest
from decodelab.engine.text import chat


class MediaPrompts:
    """Reads those of one engine. Without a `processor`, the model's own is loaded when it is first needed."""

    def __init__(self, tokenizer: Any, processor: Any, trust_remote_code: bool) -> None:
        self._tokenizer, self._processor, self._trusted = tokenizer, processor, trust_remote_code

    def read(self, spec: OpenRequest, model: Any) -> bool:
        """Give `spec` its prompt, its source and its media. Returns False for a prompt of tokens alone."""
        request, hears = spec.request, whisper.hears(model.config)
        if (spec.options.language or spec.options.task) and not hears:
            raise ValueError(f"language and task are for Whisper, and the model is a {spec.runner.model.name}")
        if isinstance(request, BatchRow):
            if (media := request.batch.media) is not None:
                spec.media, spec.media_row = media, request.prompt_number
                _set_ids(spec, _own_ids(spec), request.decoder_prompt)
            return media is not None
        given: dict[Kind, Any] = {"inputs_embeds": request.inputs_embeds, "audio": request.audio}
        given["images"] = request.images or None
        if chat.is_chat(request.prompt) and (hears or sees(model)):
            given |= _in_messages(request.prompt, "audio" if hears else "images", given)
        if not (kinds := [kind for kind, value in given.items() if value is not None]):
            if hears:
                raise BadPrompt("Whisper needs audio: Request(audio=...)")
            return False
        if len(kinds) > 1:
            raise BadPrompt(f"a request cannot have both {kinds[0]} and {kinds[1]}")
        spec.runner.media.check(kinds[0])
        read = {"inputs_embeds": self._embeddings, "audio": self._audio, "images": self._images}[kinds[0]]
        read(spec, model, given[kinds[0]])
        return True

    def token_ids(self, spec: OpenRequest, model: Any) -> list[int]:
        """Of a prompt without media. A vision-language model may keep its chat template in its processor alone."""
        tokenizer, prompt, options = self._tokenizer, spec.request.prompt, spec.options
        if chat.is_chat(prompt) and tokenizer is not None and not tokenizer.chat_template and sees(model):
            prompt = prompts.chat_text(tokenizer, prompt, options, self._processor_of(model))
        return prompts.encode(tokenizer, prompt, options)

    def _embeddings(self, spec: OpenRequest, model: Any, given: Tensor) -> None:
        ids = _own_ids(spec)
        if ids and len(ids) != len(given):
            raise BadPrompt(
                f"inputs_embeds has {len(given)} vectors, and the prompt {len(ids)} tokens; give a token for each "
                "vector, or no prompt"
            )
        if not len(given) or not given.isfinite().all():
            raise BadPrompt("inputs_embeds is empty, or holds NaN or infinity")
        inputs = {"inputs_embeds": given[None], "attention_mask": given.new_ones((1, len(given)), dtype=torch.int64)}
        spec.media = Media("inputs_embeds", lambda: inputs, has_ids=bool(ids))
        _set_ids(spec, ids or [0] * len(given), [spec.options.decoder_start_token_id or 0])

    def _audio(self, spec: OpenRequest, model: Any, given: Any) -> None:
        """A text is what was said before, and token ids are the decoder's whole prompt."""
        extractor, options, prompt = self._processor_of(model).feature_extractor, spec.options, spec.request.prompt

        def load() -> Mapping[str, Any]:
            samples = media_files.audio(given, extractor.sampling_rate, extractor.n_samples)
            found = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt")
            return {"input_features": found["input_features"]}

        if (ids := prompts.as_ids(prompt)) and (options.language or options.task):
            raise BadPrompt("token ids are the whole prompt of Whisper's decoder, so language and task cannot be added")
        spec.media = Media("audio", load, has_ids=False)
        (features,) = spec.runner.media.encode(spec.media)
        if not ids:
            start = options.decoder_start_token_id or 0
            detect = functools.partial(spec.runner.media.first_logits, features, start)
            try:
                ids = whisper.start_tokens(
                    model, model.generation_config, start, options.language, options.task, detect
                )
            except ValueError as error:
                raise BadPrompt(str(error)) from error
            if before := _text_of(prompt).strip():
                prompts.check_text(self._tokenizer, before, "the prompt")
                spelt = self._tokenizer(f" {before}", add_special_tokens=False, split_special_tokens=True)["input_ids"]
                ids = [self._tokenizer.convert_tokens_to_ids("<|startofprev|>"), *spelt, *ids]
        _set_ids(spec, [0] * len(features.places), ids)

    def _images(self, spec: OpenRequest, model: Any, given: tuple[Any, ...]) -> None:
        processor, options, prompt = self._processor_of(model), spec.options, spec.request.prompt
        if chat.is_chat(prompt):
            text = prompts.chat_text(processor.tokenizer, _with_parts(prompt, len(given)), options, processor)
        elif isinstance(prompt, str):
            text = prompt
        else:
            raise BadPrompt("a prompt with images must be text or chat messages, since the processor makes its tokens")
        prompts.check_text(processor.tokenizer, text, "the prompt")
        bos, special = processor.tokenizer.bos_token, options.add_special_tokens
        special = not (bos and text.startswith(bos)) if special is None else special

        def load() -> Mapping[str, Any]:
            images = [media_files.image(one) for one in given]
            try:
                found = dict(processor(text=[text], images=[images], add_special_tokens=special, return_tensors="pt"))
            except (ValueError, TypeError, IndexError, StopIteration) as error:
                raise BadPrompt(f"the model's processor cannot join the prompt and its images: {error}") from error
            return found | {"attention_mask": torch.ones_like(found["input_ids"])}

        ids = (inputs := load())["input_ids"][0].tolist()
        if model.config.image_token_id not in ids:
            raise BadPrompt(
                "the prompt has no place for its images; give chat messages, or write the model's image token"
            )
        spec.media = Media("images", load)
        spec.runner.media.encode(spec.media, inputs)
        spec.prompt = ids

    def _processor_of(self, model: Any) -> Any:
        if self._processor is None:
            processor = copy.copy(load_processor(model, trust_remote_code=self._trusted))
            processor.tokenizer = self._tokenizer or processor.tokenizer
            self._processor = processor
        return self._processor


def encode_for_all(spec: OpenRequest) -> str | None:
    """Make the features of each model that reads the request's own prompt. Returns any fault."""
    assert spec.media is not None
    for name, runner in {"": spec.runner, **spec.companions}.items():
        if name in spec.companion_ids:
            continue
        ours, theirs = (one.model.plain.get_input_embeddings().weight for one in (spec.runner, runner))
        if spec.media.kind == "inputs_embeds" and ours is not theirs:
            return f"inputs_embeds mean nothing to the {name} model, which has embeddings of its own"
        try:
            places = [one.media.encode(spec.media)[spec.media_row].places for one in (runner, spec.runner)]
        except BadPrompt as error:
            return f"the {name} model: {error}" if name else str(error)
        if places[0].tolist() != places[1].tolist():
            return f"the {name} model gives the prompt's {spec.media.kind} other places than the main one does"
    return None


def _own_ids(spec: OpenRequest) -> list[int]:
    prompt = spec.request.prompt
    return [] if isinstance(prompt, str) and not prompt else prompts.encode(spec.tokenizer, prompt, spec.options)


def _set_ids(spec: OpenRequest, ids: list[int], decoder_prompt: list[int]) -> None:
    spec.source, spec.prompt = (ids, decoder_prompt) if spec.runner.model.has_encoder else ([], ids)


def _messages(read: Callable[..., Any], prompt: Any, *arguments: Any) -> Any:
    try:
        return read(chat.checked_messages(prompt), *arguments)
    except ValueError as error:
        raise BadPrompt(f"the chat prompt cannot be tokenised: {error}") from error


def _in_messages(prompt: Any, kind: Kind, given: Mapping[Kind, Any]) -> dict[Kind, Any]:
    """The media of this `kind` that chat messages hold. A part may also just mark the place of one that is `given`."""
    parts = _messages(chat.media_of, prompt, "audio" if kind == "audio" else "image")
    if not (held := [one for one in parts if one is not None]):
        if parts and len(parts) != (count := len(given[kind] or ()) if kind == "images" else given[kind] is not None):
            raise BadPrompt(f"the messages have {len(parts)} empty parts for {kind}, and the request brings {count:d}")
        return {}
    if len(held) < len(parts) or given[kind] is not None:
        raise BadPrompt(f"give the {kind} either all in the messages' parts, or all as {kind}=")
    if kind == "audio" and len(held) > 1:
        raise BadPrompt(f"Whisper takes one piece of audio, and the messages hold {len(held)}")
    return {kind: held[0] if kind == "audio" else tuple(held)}


def _with_parts(prompt: Any, images: int) -> list[chat.Message]:
    return _messages(chat.with_image_parts, prompt, images)


def _text_of(prompt: Any) -> str:
    if chat.is_chat(prompt):
        return " ".join(_messages(chat.texts_of, prompt))
    if not isinstance(prompt, str) and prompts.as_ids(prompt) is None:
        raise TypeError(f"each prompt must be a string, a list of token ids or chat messages, not {prompt!r:.80}")
    return prompt if isinstance(prompt, str) else ""
