"""HF's side on encoder-decoders, against `generate` called as its manual says."""

import pytest
import torch

from decodelab import BeamHF, Greedy
from decodelab.engine.inputs.options import Options
from decodelab.experiments.hf.reference import HF, Rescorer, eager_attention
from tests.models import DEVICE, SEQ2SEQ, tiny
from tests.references import close

SOURCES = [[5, 7, 3, 9, 11, 4, 2], [8, 2], [6, 13, 17, 2]]
OPTIONS = Options(max_new_tokens=8, eos_token_id=(2, 5))


def plain(model, source, **arguments):
    ids = torch.tensor([source], device=DEVICE)
    arguments |= {"max_new_tokens": 8, "eos_token_id": [2, 5], "return_dict_in_generate": True, "output_scores": True}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **arguments)


@pytest.mark.parametrize("strategy", [Greedy(), BeamHF(3)], ids=repr)
@pytest.mark.parametrize("family", SEQ2SEQ)
def test_a_batch_of_sources_gives_what_each_gives_alone_without_the_start_token(family, strategy):
    model = tiny(family, decoder_start_token_id=2)
    alone = [plain(model, source, num_beams=getattr(strategy, "num_beams", 1)).sequences for source in SOURCES]
    found = [list(best.tokens) for (best,) in HF(model, strategy, OPTIONS).generate(SOURCES)]
    assert found == [sequences[0, 1:].tolist() for sequences in alone]
    assert max(map(len, found)) > 1


@pytest.mark.parametrize("family", SEQ2SEQ)
def test_rescoring_gives_the_scores_of_generate_and_measures_half_precision(family):
    model = tiny(family, decoder_start_token_id=2)
    output = plain(model, SOURCES[0], min_new_tokens=8, output_logits=True)
    tokens = output.sequences[0, 1:].tolist()
    expected = [logits[0].log_softmax(-1)[token].item() for logits, token in zip(output.logits, tokens, strict=True)]
    assert Rescorer(model)(SOURCES[0], tokens).logprobs.tolist() == close(expected)
    half = Rescorer(model.bfloat16())(SOURCES[0], tokens)
    assert half.token_error > 0
    assert half.logprobs.tolist() == close(Rescorer(model.float())(SOURCES[0], tokens).logprobs.tolist())


def test_eager_attention_reaches_the_stacks_that_have_a_config_of_their_own():
    model = tiny("t5")
    model.set_attn_implementation("sdpa")
    with eager_attention(model):
        assert {stack.config._attn_implementation for stack in (model.encoder, model.decoder)} == {"eager"}
    assert model.decoder.config._attn_implementation == "sdpa"
