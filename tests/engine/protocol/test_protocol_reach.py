"""What a strategy can reach besides logits: text, records, hidden states, companions, given tokens and an engine."""

from dataclasses import dataclass, field, replace

import pytest
import torch

from decodelab import BeamHF, Bounds, Branches, Engine, Greedy, Request, Sampling, Strategy
from decodelab.engine.protocol.strategy import Companion
from tests.models import byte_tokenizer, shared, tiny
from tests.references import close, hf_outputs, next_logprobs, token_logprobs
from tests.sweeps import sweep

PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6, 5], [2], [7, 1, 8]]


@dataclass(frozen=True)
class Watcher(Strategy):
    """A beam search of width 2 that shows each step's rows to `look`."""

    look: object
    others: dict = field(default_factory=dict)

    def bounds(self, max_new_tokens):
        return Bounds(rows=2, outputs=2, reads_hidden=True)

    def companions(self):
        return self.others

    def step(self, rows):
        self.look(rows)
        score, parent, token = rows.best(rows.log_softmax(), 2)
        return Branches(parent, token, score, rows.ends(parent, token))


def paths(rows):
    return [tokens[:length] for tokens, length in zip(rows.tokens.tolist(), rows.length.tolist(), strict=True)]


def run(engine, strategy, prompts=PROMPTS, **options):
    results = engine.generate(prompts, strategy, **{"max_new_tokens": 4, **options})
    assert [result.error for result in results] == [None] * len(prompts)
    return results


@pytest.mark.parametrize(
    ("family", "backend"), [("llama", "paged"), ("gpt2", "paged"), ("t5", "paged"), ("llama", "reference")]
)
def test_hidden_states_are_hfs(family, backend, pace):
    model, seen = shared(family), []

    def look(rows):
        for row, path in enumerate(paths(rows)):
            given = {"input_ids": rows.prompt_ids + path}
            if family == "t5":
                given = {"input_ids": rows.prompt_ids, "decoder_input_ids": [1, *path]}
            inputs = {name: torch.tensor([ids], device=model.device) for name, ids in given.items()}
            output = model(**inputs, output_hidden_states=True)
            wanted = output.decoder_hidden_states if family == "t5" else output.hidden_states
            assert rows.layers == len(wanted) - 1
            for layer in range(-1, len(wanted)):
                torch.testing.assert_close(rows.hidden(layer)[row], wanted[layer][0, -1], rtol=1e-4, atol=1e-4)
                before = wanted[layer][0, : -1 - len(path)]
                torch.testing.assert_close(rows.prompt_hidden(layer), before, rtol=1e-4, atol=1e-4)
        if family != "t5":  # which scales its last state
            torch.testing.assert_close(rows.head(rows.hidden(-1)), rows.logits, rtol=1e-4, atol=1e-4)
        seen.append(rows.width)

    run(Engine(model, backend=backend), Watcher(look), [*PROMPTS, Request([4, 4], Greedy())], max_new_tokens=2)
    assert sum(seen) == 3 * len(PROMPTS)


@pytest.mark.parametrize("family", sweep(["gemma3_text", "t5"], quick=["gemma3_text"]))
@pytest.mark.parametrize("settings", [{}, {"cache_tokens": 44, "block_size": 2}, {"backend": "reference"}], ids=str)
def test_companions_follow_the_tree_from_their_own_prompts(family, settings, pace):
    model, other = shared(family), tiny(family, seed=1)

    def look(rows):
        own = rows.request.record["other"]
        for name, source, prompt in ("self", model, own), ("other", other, rows.prompt_ids):
            wanted = [next_logprobs(source, prompt, path) for path in paths(rows)]
            assert rows.companion(name).log_softmax().tolist() == [close(line) for line in wanted]

    others = {"self": Companion(prompt=lambda request, _: request.record["other"]), "other": other}
    requests = [Request(prompt, record={"other": [8] * (i * 5) + [11 + i]}) for i, prompt in enumerate(PROMPTS)]
    engine = Engine(model, **settings)
    run(engine, Watcher(look, others), requests, max_new_tokens=12 if "cache_tokens" in settings else 3)
    assert bool(engine.stats.preemptions) == ("cache_tokens" in settings)


@pytest.mark.parametrize(
    ("prompt", "cause"), [([], "is empty"), (7, "is no prompt"), ([99], "each id in"), ([1] * 300, "context of 256")]
)
def test_a_bad_companion_prompt_fails_only_its_request(prompt, cause):
    strategy = Watcher(id, {"second": Companion(prompt=lambda request, ids: request.record.get("other", ids))})
    good, bad = Engine(shared()).generate([[1], Request([1], record={"other": prompt})], strategy, max_new_tokens=2)
    assert good.error is None
    assert cause in bad.error


@dataclass(frozen=True)
class Forcing(Strategy):
    """Greedy on two rows, which start with the tokens that the record gives."""

    def bounds(self, max_new_tokens):
        return Bounds(rows=2, outputs=2, lanes=True)

    def companions(self):
        return {"twin": Companion()}

    def prepare_request(self, request, tokenizer):
        if "starts" not in request.record:
            raise ValueError("the record has no starts")
        return list(request.record["starts"])

    def step(self, rows):
        parent, running = rows.lanes()
        token, then = rows.companion("twin").logits.argmax(-1)[parent], ()
        if rows.memory:
            token, then = token.new_tensor([start[0] for start in rows.memory]), [start[1:] for start in rows.memory]
            rows.memory.clear()
        return Branches(parent, token, running.float().log(), rows.ends(parent, token), then=then)


def test_given_tokens_are_appended_and_scored_and_obey_the_stop_rules(pace):
    model, starts = shared(), [[[5, 6, 7], [8]], [[5], [6, 2, 7]], [[3] * 9, [4, 4]]]
    requests = [Request(prompt, record={"starts": own}) for prompt, own in zip(PROMPTS, starts, strict=True)]
    events = list(Engine(model).stream([*requests, [1]], Forcing(), max_new_tokens=6, eos_token_id=2))
    results = {event.request_id: event.result for event in events if event.finished}
    assert results["3"].error == "Forcing: the record has no starts"
    for id, (prompt, own) in enumerate(zip(PROMPTS, starts, strict=True)):
        for output, start in zip(results[str(id)].outputs, own, strict=True):
            wanted = start[: start.index(2) + 1 if 2 in start else 6]
            if wanted[-1] != 2 and len(wanted) < 6:
                wanted += hf_outputs(model, prompt + start, Greedy(), [2], max_new_tokens=6 - len(start))[0][0]
            assert output.token_ids == wanted
            assert output.token_logprobs == close(token_logprobs(model, prompt, wanted))
            assert [
                t for e in events if (e.request_id, e.index) == (str(id), output.index) for t in e.token_ids
            ] == wanted


@pytest.mark.parametrize("start", [[1, 99], [1, "Wait"]])
def test_a_wrong_given_token_names_the_strategy(start):
    with pytest.raises((ValueError, TypeError), match=r"each id in Forcing's Branches\.then"):
        Engine(shared()).generate(Request([1], record={"starts": [start, [1]]}), Forcing())


def test_the_engine_can_be_called_before_the_first_step_too():
    engine, found = Engine(shared()), []

    def inner(*_):
        found.extend(engine.generate(Request([1] * 20, id="inner"), Greedy(), max_new_tokens=1, keep_cache=True))
        return [1]

    engine.generate([[1], []], Watcher(id, {"second": Companion(prompt=inner)}), max_new_tokens=1, on_result=inner)
    assert [result.error for result in found] == [None] * 3
    engine.block_range("inner").close()
    assert engine.release("inner")


def test_a_step_reads_text_and_calls_the_running_engine(pace):
    tokenizer, texts = byte_tokenizer(), []
    engine = Engine(tiny(vocab_size=len(tokenizer)), tokenizer)
    (mark,) = tokenizer.encode("!", add_special_tokens=False)

    def look(rows):
        if path := paths(rows)[0]:
            assert rows.text(0, mark) == tokenizer.decode([*path, mark])
            texts.append(rows.text(0))
            assert engine.score([rows.prompt_ids], [path])[0].outputs[0].logprob == close(rows.score[0].item())

    (result,) = run(engine, Watcher(look), ["Hi"])
    assert texts == [run(engine, BeamHF(2), ["Hi"], max_new_tokens=n)[0].outputs[0].text for n in (1, 2, 3)]
    assert result.outputs[0].token_ids == run(engine, BeamHF(2), ["Hi"])[0].outputs[0].token_ids


@dataclass(frozen=True)
class Worst(Sampling):
    def select_outputs(self, outputs, request):
        return [replace(one, score=-one.logprob) for one in sorted(outputs, key=lambda one: one.logprob)[:2]]


def test_select_has_the_last_word_on_outputs_events_and_the_trace(pace):
    engine, options = Engine(shared()), {"seed": 0, "max_new_tokens": 4, "trace": True}
    (plain,) = engine.generate([[1, 2]], Sampling(5), **options)
    events = list(engine.stream([[1, 2]], Worst(5), **options))
    result, wanted = events[-1].result, sorted(plain.outputs, key=lambda one: one.logprob)[:2]
    assert [(one.id, one.index, one.score) for one in result.outputs] == [
        (f"{i}_0", i, close(-one.logprob)) for i, one in enumerate(wanted)
    ]
    assert [event.token_ids for event in events] == [one.token_ids for one in wanted]
    assert [result.trace.token[path].tolist() for path in result.trace.paths] == [one.token_ids for one in wanted]


def test_scores_in_hfs_order_are_refused_where_outputs_are_reordered():
    with pytest.raises(ValueError, match="which Worst does not keep"):
        Engine(shared()).generate([[1]], Worst(5), output_logits=True)
