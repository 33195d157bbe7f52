"""Parts for references that decode one text at a time, with a whole forward pass for each token."""

import math
import random

import torch
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from decodelab import Engine, Request
from decodelab.kernels.gumbel_sample import RandomKey, gumbel, uniform
from tests.models import VOCAB, shared
from tests.references import assert_matches, random_prompt

LETTERS = ["", "\n", " ", *"abcdefghijklmnop"]  # the text of each token; 0 is the EOS


def letter_tokenizer(vocab=VOCAB):
    core = Tokenizer(BPE({piece or "<end>": i for i, piece in enumerate(LETTERS[:vocab])}, []))
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")


def text_of(tokens):
    return "".join(LETTERS[token] for token in tokens)


@torch.no_grad()
def forward(model, prompt, tokens):
    """The next token's logits [vocab], and the decoder's hidden states [layers + 1, positions, hidden]."""
    given = {"input_ids": [*prompt, *tokens]}
    if model.config.is_encoder_decoder:
        given = {"input_ids": prompt, "decoder_input_ids": [model.config.decoder_start_token_id, *tokens]}
    inputs = {name: torch.tensor([ids], device=model.device) for name, ids in given.items()}
    output = model(**inputs, use_cache=False, output_hidden_states=True)
    hidden = output.decoder_hidden_states if model.config.is_encoder_decoder else output.hidden_states
    return output.logits[0, -1].double().cpu(), torch.cat(hidden)


@torch.no_grad()
def embedded(model, tokens):
    """[tokens, size], as HF takes `inputs_embeds`."""
    decoder = model.get_decoder() if model.config.is_encoder_decoder else model
    return decoder.get_input_embeddings()(torch.tensor(tokens, dtype=torch.int64, device=model.device))


@torch.no_grad()
def logits_after(model, prompt, vectors):
    """The next token's logits [vocab], if the model has been fed `vectors` after its prompt."""
    seq2seq = model.config.is_encoder_decoder
    start = embedded(model, [model.config.decoder_start_token_id] if seq2seq else prompt)
    fed = torch.stack([*start, *(vector.to(start) for vector in vectors)])[None]
    given = {"input_ids": torch.tensor([prompt], device=model.device), "decoder_inputs_embeds": fed}
    return model(**given if seq2seq else {"inputs_embeds": fed}, use_cache=False).logits[0, -1].double().cpu()


def noise(seed, position, vocab=VOCAB):
    """What a draw adds to the scores before it takes the largest."""
    return gumbel(uniform(RandomKey(*torch.tensor([[seed], [position], [0]]), 0), vocab))[0]


def random_requests(name, count, strategy):
    """Each has `strategy(rng)`, and the options that `processed` and `ended` know."""
    rng = random.Random(name)
    return [
        Request(
            random_prompt(rng, 20),
            strategy(rng),
            max_new_tokens=rng.randint(1, 10),
            min_new_tokens=rng.choice([0, 1]),
            eos_token_id=rng.sample(range(VOCAB), 2),
            suppress_tokens=rng.sample(range(VOCAB), rng.choice([1, 6])),
            repetition_penalty=rng.choice([1.0, 1.4]),
        )
        for _ in range(count)
    ]


def processed(scores, request, tokens, start=None):
    """An encoder-decoder's history begins with its `start` token, and not with the prompt."""
    options, scores = request.options, scores.clone()
    for token in {*(request.prompt if start is None else [start]), *tokens}:
        scores[token] *= options["repetition_penalty"] ** (1 if scores[token] < 0 else -1)
    early = options["eos_token_id"] if len(tokens) < options["min_new_tokens"] else []
    scores[[*options["suppress_tokens"], *early]] = -math.inf
    return scores


def ended(request, tokens):
    options = request.options
    return len(tokens) == options["max_new_tokens"] or (bool(tokens) and tokens[-1] in options["eos_token_id"])


def contrasted(request, distributions):
    """The tokens of each output, where `distributions(tokens)` gives the strong and the weak logits."""
    strategy, outputs = request.strategy, []
    for sample in range(getattr(strategy.base, "n", 1)):
        tokens = []
        while not ended(request, tokens):
            strong, weak = (logits.log_softmax(0) for logits in distributions(tokens))
            scores = processed(strong - weak, request, tokens)
            scores[strong < math.log(strategy.alpha) + strong[scores.isfinite()].max()] = -math.inf
            if hasattr(strategy.base, "seed"):
                scores = scores / strategy.base.temperature + noise(strategy.base.seed + sample, len(tokens))
            tokens.append(int(scores.argmax()))
        outputs.append((tokens, None))
    return outputs


def sampled(model, request, start, sampling, number, until=None):
    """The tokens `start`, and what sample `number` of a seeded `sampling` adds before it ends or completes `until`."""
    tokens = list(start)
    while not ended(request, tokens) and not (until and until in text_of(tokens[len(start) :])):
        scores = processed(forward(model, request.prompt, tokens)[0], request, tokens) / sampling.temperature
        tokens.append(int((scores + noise(sampling.seed + number, len(tokens))).argmax()))
    return tokens


def voted(scored, answer):
    """From each text's tokens and weight to its tokens and its answer's share, best first. Ties go by the weight."""
    scored = sorted(scored, key=lambda pair: -pair[1])
    if answer is None:
        return scored
    answers, total = [answer(text_of(tokens)) for tokens, _ in scored], sum(weight for _, weight in scored) or 1
    votes = [(given, weight) for given, (_, weight) in zip(answers, scored, strict=True) if given is not None]
    shares = [sum(weight for other, weight in votes if other == given) / total for given in answers]
    return sorted(zip([tokens for tokens, _ in scored], shares, strict=True), key=lambda pair: -pair[1])


def length_class(text):
    """An answer that several texts share, and that some lack."""
    return len(text) % 3 or None


def assert_equal_to_the_reference(cases):
    """Each case is a request for the shared model, with the tokens and the score of each output that it must give."""
    results = Engine(shared(), letter_tokenizer()).generate([request for request, _ in cases])
    for result, (_, expected) in zip(results, cases, strict=True):
        assert_matches(result, expected)
