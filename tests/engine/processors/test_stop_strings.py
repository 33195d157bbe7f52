"""The automaton for stop strings, against HF's matcher."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
from transformers import StopStringCriteria

from decodelab import BeamHF, BeamLegacy, Engine, Greedy, Request, Sampling, Speculative
from decodelab.engine.processors import stop_strings
from decodelab.engine.processors.stop_strings import StopAutomaton, stop_matcher
from decodelab.engine.step.group import Group
from tests.models import DEVICE, byte_tokenizer, shared
from tests.references import assert_same
from tests.strategies import BestFirst, ShrinkingBeam
from tests.vocabularies import KINDS

TEXT = "we walked home.\n\n we walk é 日本 aaab ababa pass"
tokenizer_of = functools.cache(lambda kind: KINDS[kind]())


def case(kind, seed):
    """Stop strings from a text, and a supply of tokens that often spell parts of it."""
    rng, tokenizer = random.Random(f"{kind}{seed}"), tokenizer_of(kind)
    starts = [rng.randrange(len(TEXT) - 1) for _ in range(rng.randint(1, 4))]
    strings = ("aab", "aba", tokenizer.all_special_tokens[0] + "w", *(TEXT[i : i + rng.randint(1, 7)] for i in starts))
    ids = []
    for _ in range(60):
        part = TEXT[(start := rng.randrange(len(TEXT))) : start + rng.randint(1, 14)]
        ids += tokenizer.encode(part, add_special_tokens=False)
        ids += rng.sample([*tokenizer.all_special_ids[:1], len(tokenizer) + 5, rng.randrange(len(tokenizer))], seed % 2)
    return tokenizer, strings, torch.tensor(ids)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"word_ends"}))
def test_the_automaton_finds_what_hfs_matcher_does(kind, seed):
    tokenizer, strings, ids = case(kind, seed)
    ours, theirs = stop_matcher(tokenizer, strings), StopStringCriteria(tokenizer, list(strings))
    assert isinstance(ours, StopAutomaton)
    for size in 1, 2, 30:
        windows = ids.unfold(0, size, 1)
        assert ours(windows).tolist() == (expected := theirs(windows, None).tolist())
    assert 0 < sum(expected) < len(expected)


def test_the_kernel_reads_across_the_prompts_end_for_each_requests_own_strings(kernels):
    rng, buffer, rules, rows = random.Random(0), [0], [], []
    for seed, prompt_size in enumerate([1, 2, 20, 20]):
        tokenizer, strings, ids = case("llama", seed)
        automaton, start = stop_matcher(tokenizer, strings), rng.randrange(50)
        prompt, path = ids[start : start + prompt_size + 40].split([prompt_size, 40])
        end = prompt[-automaton.reach :].tolist()
        place = len(buffer) + len(automaton.classes) + len(automaton.table)
        rules.append([len(buffer), len(automaton.classes), automaton.reach, place, len(end)] if seed < 3 else [0] * 5)
        buffer += [*automaton.classes, *automaton.table, *end]
        rows.append((prompt, path, StopStringCriteria(tokenizer, list(strings))))

    # Row i of a request has the first i tokens of its path. Each is asked as it is, and with the next token.
    length = torch.arange(40).repeat(4, 1)
    tokens = torch.stack([torch.cat([prompt[-1:], path]).repeat(40, 1).tril() for prompt, path, _ in rows])
    token = torch.stack([torch.cat([torch.full((40,), -1), path]) for _, path, _ in rows])
    given = tokens, length, torch.tensor(np.array(buffer, np.int32)), torch.tensor(rules), length.repeat(1, 2), token
    found = kernels.completes(*(one.to(DEVICE) for one in given)).tolist()
    for (prompt, path, theirs), own in zip(rows[:3], found, strict=False):
        sizes = [*range(40), *range(1, 41)]
        assert own == [size > 0 and theirs(torch.cat([prompt, path[:size]])[None], None).item() for size in sizes]
    assert sum(map(any, found)) >= 2
    assert not any(found[3])


STRATEGIES = [Greedy(), Sampling(3), BeamHF(3, num_return_sequences=3), BeamLegacy(3, 3), ShrinkingBeam(3)]
STRATEGIES += [BestFirst(400), Speculative(), Speculative(shared(), 3, Sampling(2), branching=[2])]
SETS = [["!", "$%"], ['"#', "&'", "++", "-.", "0"], []]


@pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda strategy: type(strategy).__name__)
def test_every_strategy_stops_where_it_does_with_hfs_matcher_on_the_host(strategy, pace, monkeypatch):
    def run():
        stop_strings._matcher.cache_clear()
        pairs = itertools.product([[1, 2, 5], [4], [12, 9]], SETS)
        requests = [Request(prompt, stop_strings=strings) for prompt, strings in pairs]
        engine = Engine(shared(), byte_tokenizer())
        results = engine.generate(
            requests, strategy, max_new_tokens=4 if isinstance(strategy, BestFirst) else 10, seed=0
        )
        stop_strings._matcher.cache_clear()
        return results, any("stop_strings" in cause for cause in engine.stats.slow_paths)

    ours, ours_is_slow = run()
    monkeypatch.setattr(stop_strings, "_MOST_ENTRIES", 0)
    theirs, theirs_is_slow = run()
    assert (ours_is_slow, theirs_is_slow) == (False, True)
    assert_same(ours, theirs)
    assert "stop" in {output.finish_reason for result in ours for output in result.outputs}


@pytest.mark.parametrize("pace", ["ahead"], indirect=True)
def test_requests_with_any_stop_strings_or_none_share_one_graph(pace, monkeypatch):
    engine, steps, step = Engine(shared(), byte_tokenizer()), [], Group.step
    requests = [Request([1, 2, 5], stop_strings=strings) for strings in SETS]
    first = engine.generate(requests, BeamHF(2))
    monkeypatch.setattr(Group, "_step", lambda *_, **__: pytest.fail("a step ran outside its graph"))
    monkeypatch.setattr(Group, "step", lambda *given: steps.append(1) or step(*given))
    assert_same(engine.generate(requests, BeamHF(2)), first)
    assert len(steps) == engine.stats.steps


def test_a_token_that_is_added_later_is_read_too():
    tokenizer = KINDS["byte_level"]()
    stop_matcher(tokenizer, ("zz",))
    tokenizer.add_tokens(["buzz"])
    assert stop_matcher(tokenizer, ("zz",))(torch.tensor([[len(tokenizer) - 1]])).item()
