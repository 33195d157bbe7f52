"""A model for lm-evaluation-harness. docs/lm-eval.md is the manual."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text, resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from decodelab import Engine, Node, Request, Strategy, program
from decodelab.engine.base import checks
from decodelab.engine.core.input_processor import checked_type
from decodelab.engine.core.resolve_options import Resolver
from decodelab.engine.inputs.options import checked_options
from decodelab.engine.models import support
from decodelab.engine.results.deferred import replaced
from decodelab.integrations import search
from decodelab.live import Live, Report

_NEW_TOKENS = 256  # the harness's own default
_IN_A_CALL = 4096  # requests; the engine holds a call's results


@program
async def _until(root: Node, strategy: Strategy, stops: list[str]) -> list[Node]:
    """The harness seeks its stop strings in the output alone, whereas the engine's own may begin in the prompt."""
    return await root.generate(strategy, until=stops or None)


class _Plan(NamedTuple):
    """How to decode the documents that have the same settings and repeats."""

    room: int  # for a prompt's tokens
    options: dict[str, Any]
    programs: list[tuple[Strategy, int]]  # of a document's requests, each with the number of its outputs that count


@register_model("decodelab")
class DecodelabLM(TemplateLM):
    """Without a `strategy`, it decodes as the task says, and gives the answers of the harness's `HFLM`.

    A name is loaded by `Engine.from_pretrained`, which gets the further arguments. The engine makes its own batches,
    so the `batch_size` and `max_batch_size` that the harness gives every model change nothing. `report_progress`
    gets the figures of the progress bar.
    """

    def __init__(
        self,
        engine_or_name: Engine | str | None = None,
        strategy: Strategy | None = None,
        *,
        pretrained: str | None = None,
        max_length: int | None = None,
        chat_template_args: dict[str, Any] | None = None,
        report_progress: Report | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        if (engine_or_name is None) == (pretrained is None):
            raise TypeError("DecodelabLM takes an Engine or a model's name, which may also be given as pretrained=")
        if isinstance(source := engine_or_name or pretrained, Engine) and loading:
            raise TypeError(f"{', '.join(loading)} would say how to load a model, and an Engine has been given")
        self.engine = source if isinstance(source, Engine) else Engine.from_pretrained(str(source), **loading)
        self.strategy = None if strategy is None else checked_type(strategy)
        self.tokenizer, config = self.engine.tokenizer, self.engine.model.config
        if self.tokenizer is None:
            raise ValueError("the harness works on text, so its engine needs a tokenizer")
        self.backend = "seq2seq" if config.is_encoder_decoder else "causal"
        self.max_length = max_length or resolve_max_length(config, self.tokenizer)
        checks.integer("max_length", self.max_length, 1)
        self._device, self._template_arguments = self.engine.model.device, chat_template_args or {}
        self._report, self._encoded = report_progress, dict[str, list[int]]()

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            return (self._encoded.get(string) or self._encode_all([string])[string]).copy()
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def _encode_all(self, strings: Iterable[str]) -> dict[str, list[int]]:
        """Each distinct one once, and on all cores."""
        bos, distinct, found = self.tokenizer.decode(self.prefix_token_id), set(strings), dict[str, list[int]]()
        for has_bos in (False, True):  # a chat template has written it already
            for alike in _chunks([one for one in distinct if one.startswith(bos) == has_bos]):
                encoded = self.tokenizer(alike, add_special_tokens=not has_bos, verbose=False)
                found.update(zip(alike, encoded["input_ids"], strict=True))
        return found

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """The harness encodes each context alone and with its continuation, which takes longer than scoring them."""
        pairs = [instance.args for instance in requests]
        self._encoded = self._encode_all(text for one, two in pairs for text in (one.rstrip(), one + two))
        try:
            return super().loglikelihood(requests, disable_tqdm)
        finally:
            self._encoded = {}

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending, **self._template_arguments)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        groups = [list(copies) for _, copies in itertools.groupby(requests, id)]  # repeats are one object
        texts = []
        with self._live(len(requests), disable_tqdm) as live:
            for call in _chunks(groups):
                texts += self._texts(call, live)
        return texts

    def _live(self, requests: int, hidden: bool) -> Live:
        return Live(self.engine, requests, requests, None, self._report, hidden)

    def _texts(self, groups: Sequence[list[Instance]], live: Live) -> list[str]:
        """From one call of the engine."""
        prompts, plans = self._encode_all(copies[0].args[0] for copies in groups), dict[tuple[str, int], _Plan]()
        requests, counts = [], []
        for copies in groups:
            prompt, settings = copies[0].args[:2]
            if (key := (repr(settings), len(copies))) not in plans:
                plans[key] = self._plan(settings, len(copies))
            room, options, programs = plans[key]
            for one, count in programs:
                requests.append(Request(prompts[prompt][-room:], one, record=copies[0].doc, **options))
                counts.append(count)
        sizes = iter(counts)  # of the results in their order, which is near enough for a bar
        results = self.engine.generate(requests, on_result=lambda _: live.finish_prompt(next(sizes)))
        live.finish_call()
        texts = []
        for instance, (_, output) in zip(itertools.chain(*groups), search.taken(results, counts), strict=True):
            whole = self.tokenizer.decode(output.token_ids, skip_special_tokens=True)
            texts.append(postprocess_generated_text(whole, instance.args[1].get("until"), None))
            self.cache_hook.add_partial("generate_until", instance.args, texts[-1])
        return texts

    def _plan(self, generation_kwargs: Mapping[str, Any], copies: int) -> _Plan:
        """The settings are checked here, since the engine's refusal could not be told from a strategy's exception."""
        try:
            settings = dict(normalize_gen_kwargs(generation_kwargs, _NEW_TOKENS))
            stops, limit = list(filter(None, settings.pop("until"))), settings.pop("max_gen_toks")
            if not all(isinstance(stop, str) for stop in stops):
                raise TypeError(f"until must be a string or a list of strings, not {stops!r}")
            stops += [self.tokenizer.eos_token] if self.tokenizer.eos_token else []
            if "max_length" in settings:
                raise ValueError("the task's generation_kwargs have max_length; give max_gen_toks instead")
            if (room := self.max_length - limit * (self.backend == "causal")) < 1:
                raise ValueError(
                    f"max_gen_toks={limit} leaves no room for a prompt in the max_length of {self.max_length}"
                )
            own, options = search.translated(self.engine.model, settings | {"max_new_tokens": limit})
            Resolver(support.unwrapped(self.engine.model), self.tokenizer)(checked_options(options))
            searches = search.for_copies(self.strategy or own, copies, limit)
            return _Plan(room, options, [(_until(strategy, stops), count) for strategy, count in searches])
        except (TypeError, ValueError) as error:
            raise search.BadSettings(str(error)) from error

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        texts = [self.tok_encode(instance.args[0]) for instance in requests]
        windows = [list(get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)) for ids in texts]
        pairs = [make_disjoint_window(one) for own in windows for one in own]
        scores = iter(self._scores(pairs, ranks=False, hidden=disable_tqdm))
        totals = [math.fsum(total for total, _ in itertools.islice(scores, len(own))) for own in windows]
        for instance, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", instance.args, total)
        return totals

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[Any]:
        pairs = [(context, continuation) for _, context, continuation in requests]
        scores = self._scores(pairs, ranks=True, hidden=disable_tqdm)
        for request, score in zip(requests, scores, strict=True):
            self.cache_hook.add_partial("loglikelihood", request[0], score)
        return scores

    def _scores(
        self, pairs: Sequence[tuple[list[int], list[int]]], ranks: bool, hidden: bool
    ) -> list[tuple[float, bool]]:
        """Each continuation's log-probability after its context and, with `ranks`, whether it is the greedy one."""
        scores = []
        with self._live(len(pairs), hidden) as live:
            for call in _chunks(pairs):
                contexts = [self._fitted(*pair) for pair in call]
                results = self.engine.score(contexts, [ids for _, ids in call], logprobs=0 if ranks else None)
                for _, output in search.taken(results, [1] * len(call)):
                    details = replaced(output).details or ()  # read from a copy, so that they are not all kept
                    scores.append((output.logprob, all(one.rank == 1 for one in details)))
                live.finish_prompt(len(call))
                live.finish_call()
        return scores

    def _fitted(self, context: list[int], continuation: list[int]) -> list[int]:
        """The end of `context`. A causal model reads `max_length` tokens at most, and never the continuation's last."""
        if len(continuation) > self.max_length:
            raise ValueError(
                f"a continuation of {len(continuation)} tokens exceeds the max_length of {self.max_length}"
            )
        return context[-(self.max_length - (len(continuation) - 1) * (self.backend == "causal")) :]


def _chunks(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (items[start : start + _IN_A_CALL] for start in range(0, len(items), _IN_A_CALL))
