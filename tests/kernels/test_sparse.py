"""The processors that touch only their own entries: both versions against plain Python."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from decodelab.kernels.history import History, pack_words
from tests.models import DEVICE, DTYPES

seeds = st.integers(0, 10**6)


def tensor(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def history_of(prompts, rows, lists=()):
    """`rows` are (request, generated tokens). Also returns each word list's start and number of groups."""
    packed = [pack_words(words) for words in lists]
    pieces = [np.array(prompt, np.int32) for prompt in prompts] + [piece for piece, _ in packed]
    starts = np.cumsum([0] + [len(piece) for piece in pieces]).tolist()
    span = 2 + max(len(tokens) for _, tokens in rows)
    history = History(
        torch.from_numpy(np.concatenate(pieces)).to(DEVICE),
        tensor([[start, len(prompt)] for start, prompt in zip(starts, prompts, strict=False)]),
        tensor([request for request, _ in rows]),
        tensor([[0, *tokens] + [0] * (span - len(tokens)) for _, tokens in rows])[:, 1:],
        tensor([len(tokens) for _, tokens in rows]),
    )
    return history, [(start, groups) for start, (_, groups) in zip(starts[len(prompts) :], packed, strict=False)]


class Scene:
    """Three requests and their rows, over few distinct tokens, with logits strided inside a larger array."""

    def __init__(self, seed, dtype):
        self.rng = rng = random.Random(seed)
        vocab = rng.choice([5, 33, 1031])
        self.alphabet = [0, vocab - 1, rng.randrange(vocab)]
        self.prompts = [self.tokens(1, rng.choice([3, 12, 1100])) for _ in range(3)]
        self.rows = [(rng.randrange(-1, 3), self.tokens(0, 9)) for _ in range(5)]
        self.stride = rng.choice([1, 2])
        self.whole = torch.randn(5, 2 * vocab + 3, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)
        self.expected = self.whole.double()
        self.vocab = vocab

    def tokens(self, least, most):
        return self.rng.choices(self.alphabet, k=self.rng.randint(least, most))

    def view(self, whole):
        return whole[:, 1 : 1 + self.stride * self.vocab : self.stride]

    def each_row(self):
        for scores, (request, tokens) in zip(self.view(self.expected), self.rows, strict=True):
            if request >= 0:
                yield scores, request, self.prompts[request], tokens

    def check(self):
        torch.testing.assert_close(self.whole, self.expected.to(self.whole.dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(seed=seeds, banning=st.booleans())
def test_a_word_biases_its_last_token_where_the_history_ends_with_the_rest(kernels, dtype, seed, banning):
    scene = Scene(seed, dtype)
    rng = scene.rng
    counts = [rng.choice([0, 1, 9, 300 if banning else 20]) for _ in range(3)]
    lists = [
        [(scene.tokens(1 + (n > 9), 8), -math.inf if banning else rng.uniform(-2, 2)) for _ in range(n)] for n in counts
    ]
    scopes = [
        (rng.choice([0, 0, 2]), rng.choice([5, 99, 99]), rng.choice([0, len(prompt)])) for prompt in scene.prompts
    ]
    history, places = history_of(scene.prompts, scene.rows, lists)

    table = tensor([place + scope for place, scope in zip(places, scopes, strict=True)])
    kernels.bias_words(scene.view(scene.whole), history, table, 512)

    for scores, request, prompt, tokens in scene.each_row():
        since, until, earliest = scopes[request]
        seen = (prompt + tokens)[earliest:]
        for (*rest, last), bias in lists[request]:
            if since <= len(tokens) < until and len(rest) <= len(seen) and seen[len(seen) - len(rest) :] == rest:
                scores[last] += bias
    scene.check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(seed=seeds, sizes=st.lists(st.sampled_from([0, 1, 2, 3, 8]), min_size=3, max_size=3))
def test_a_token_that_would_repeat_an_ngram_is_banned(kernels, dtype, seed, sizes):
    scene = Scene(seed, dtype)
    kernels.ban_ngrams(scene.view(scene.whole), history_of(scene.prompts, scene.rows)[0], tensor(sizes))
    for scores, request, prompt, tokens in scene.each_row():
        seen, n = prompt + tokens, sizes[request]
        grams = {tuple(seen[i : i + n]) for i in range(len(seen) - n + 1)} if n else ()
        scores[[last for *rest, last in grams if rest == seen[len(seen) - n + 1 :]]] = -math.inf
    scene.check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(seed=seeds, with_prompt=st.booleans())
def test_each_distinct_token_is_penalised_once(kernels, dtype, seed, with_prompt):
    scene = Scene(seed, dtype)
    settings = [scene.rng.choice([(1, 0, 0), (1.3, 0, 0), (0.5, 0, 0), (1, 0.25, 0), (1, -0.5, 1.5)]) for _ in range(3)]
    history, _ = history_of(scene.prompts, scene.rows)
    kernels.penalise(scene.view(scene.whole), history, tensor(settings, torch.float64), with_prompt)
    for scores, request, prompt, tokens in scene.each_row():
        r, f, p = settings[request]
        for token, count in Counter(prompt * with_prompt + tokens).items():
            scores[token] = (scores[token] * r if scores[token] < 0 else scores[token] / r) - f * count - p
    scene.check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(seed=seeds)
def test_a_forced_token_is_the_only_one_left(kernels, dtype, seed):
    scene = Scene(seed, dtype)
    forced = scene.rng.choices([-1, *scene.alphabet], k=5)
    kernels.force(scene.view(scene.whole), tensor(forced).repeat_interleave(2)[::2])  # a column of a wider table
    for scores, token in zip(scene.view(scene.expected), forced, strict=True):
        if token >= 0:
            scores[:], scores[token] = -math.inf, 0
    scene.check()


def ban(kernels, scores, prompt, outputs, words):
    history, (place,) = history_of(
        [prompt], [(0, tokens) for tokens in outputs], [[(word, -math.inf) for word in words]]
    )
    kernels.bias_words(scores, history, tensor([(*place, 0, 99, 0)]), len(words))
    return scores.isneginf().nonzero().tolist()


def test_each_draft_position_gets_the_mask_of_plain_decoding(kernels):
    assert ban(kernels, torch.zeros(3, 10, device=DEVICE), [4], [[], [5], [5, 6]], [[4, 5, 6]]) == [[1, 6]]
    assert ban(kernels, torch.zeros(3, 10, device=DEVICE), [4], [[], [5], [5, 5]], [[4, 4, 5]]) == []


@pytest.mark.gpu
def test_a_ban_beyond_32_bit_offsets_changes_one_entry(triton):
    scores = torch.zeros(16385, 131072, dtype=torch.float16, device=DEVICE)
    history, (place,) = history_of([[1]], [(0, [2])] * 16384 + [(0, [3])], [[([3, 131071], -math.inf)]])
    triton.bias_words(scores, history, tensor([(*place, 0, 99, 0)]), 1)
    assert scores[-1, -1] == -math.inf
    scores[-1, -1] = 0
    assert scores.amin(1).min() == 0


@pytest.mark.gpu
def test_a_new_batch_size_or_list_compiles_nothing(triton, monkeypatch):
    from triton import knobs

    ban(triton, torch.zeros(2, 50, device=DEVICE), [1], [[2]] * 2, [[2, 3]])
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **_: pytest.fail("compiled again"))
    for rows, words in (1, 1), (16, 256), (33, 10_000):
        found = ban(triton, torch.zeros(rows, 50, device=DEVICE), [1] * rows, [[2] * rows] * rows, [[2, 3]] * words)
        assert found == [[row, 3] for row in range(rows)]
