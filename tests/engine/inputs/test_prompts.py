import pytest
from transformers import NoBadWordsLogitsProcessor

from decodelab import BeamHF, Engine, Greedy, Guidance, Request, Speculative
from tests.models import byte_tokenizer, scripted_model, shared, tiny
from tests.vocabularies import llama, metaspace, saying

TURNS = "{% for m in messages %}[{{ m.role }}]BODY[end]{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
CALLS = "{% for call in m.tool_calls %}<{{ call.function.name }}>{% endfor %}"
TEMPLATES = {
    "adds": "{{ '' + m.content }}",
    "prints": "{{ m.content }}",
    "trims": "{{ m.content | trim }}",
    "parts": "{% for part in m.content %}{{ part.text }}{% endfor %}",
    "both": "{% if m.content is string %}{{ m.content }}{% else %}{{ m.content | join(attribute='text') }}{% endif %}",
}
HI = {"role": "user", "content": "Hi"}
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}
every_template = pytest.mark.parametrize("body", TEMPLATES.values(), ids=TEMPLATES)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def engine_for(tokenizer, body=TEMPLATES["adds"], family="llama", start=""):
    tokenizer.chat_template = start + TURNS.replace("BODY", body + CALLS)
    return Engine(shared(family, vocab_size=len(tokenizer)), tokenizer)


def seen(engine, prompt, **options):
    (result,) = engine.generate([prompt], Greedy(), **{"max_new_tokens": 1} | options)
    return result.error or engine.tokenizer.decode(result.prompt_ids)


@every_template
@pytest.mark.parametrize("content", ["Hi you", parts("Hi you"), parts("Hi", " you"), ["Hi", " you"]])
def test_any_template_reads_strings_and_parts(body, content):
    engine = engine_for(byte_tokenizer(), body)
    assert seen(engine, [{"role": "user", "content": content}]) == "[user]Hi you[end][assistant]"
    assert seen(engine, [HI, {"role": "assistant", "content": content}]) == "[user]Hi[end][assistant]Hi you"


@every_template
@pytest.mark.parametrize("call", [CALL, CALL | {"content": None}, CALL | {"content": ""}])
def test_a_tool_call_needs_no_content_and_is_not_continued(body, call):
    engine, start = engine_for(byte_tokenizer(), body), "[user]Hi[end][assistant]<f>[end]"
    assert seen(engine, [HI, call, {"role": "tool", "content": parts("7")}]) == start + "[tool]7[end][assistant]"
    assert seen(engine, [HI, call]) == start + "[assistant]"
    assert "cannot continue a tool call" in seen(engine, [HI, call], continue_final_message=True)


def test_continuing_can_be_asked_for_and_turned_off():
    engine, messages = engine_for(byte_tokenizer()), [HI, {"role": "assistant", "content": '{"fruit":'}]
    assert seen(engine, messages).endswith('[assistant]{"fruit":')
    assert seen(engine, messages, continue_final_message=False).endswith('{"fruit":[end][assistant]')
    assert seen(engine, [HI], continue_final_message=True) == "[user]Hi"


def test_a_requests_template_arguments_join_the_calls():
    engine = engine_for(byte_tokenizer(), start="{{ enable_thinking }}{{ (tools or [{}])[0].name }}")
    own = Request([HI], chat_template_kwargs={"tools": [{"name": "f"}]})
    assert seen(engine, own, chat_template_kwargs={"enable_thinking": False}).startswith("Falsef[user]")
    assert seen(engine, [HI]).startswith("[user]")
    with pytest.raises(ValueError, match="cannot hold tokenize"):
        seen(engine, [HI], chat_template_kwargs={"tokenize": True})


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user", "content": [*parts("Hi"), {"type": "image", "url": "a.png"}]}, "type 'image'"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "type 'input_audio'"),
        ({"role": "user", "content": [{"image": "a.png"}]}, "type 'image'"),
        (HI | {"images": ["a.png"]}, "type 'images'"),
        ({"role": "user", "content": 3}, "must be a string or a list of parts"),
        ({"role": "user"}, "has no content"),
        ({"role": "tool", "content": {"sum": 3}}, "TypeError"),
        ({"role": "user", "content": "zero"}, "ZeroDivisionError"),
    ],
)
def test_a_message_that_cannot_be_rendered_fails_its_request_alone(message, cause):
    engine = engine_for(byte_tokenizer(), "{{ '' + m.content }}{{ 1 // 0 if m.content == 'zero' }}")
    for bad, good in engine.generate([[message], [HI]], Greedy()), engine.score([[message], [HI]], ["a", "a"]):
        assert cause in bad.error
        assert (bad.outputs, good.error) == ([], None)


def test_a_prompt_has_one_bos_however_it_is_given():
    engine = engine_for(llama(), start="{{ bos_token }}")
    text = engine.tokenizer.apply_chat_template([HI], tokenize=False, add_generation_prompt=True)
    results = engine.generate([[HI], text, "Hi"], Greedy()) + engine.score([text], ["a"])
    assert [result.prompt_ids.count(1) for result in results] == [1] * 4
    assert engine.block_hashes(text) == engine.block_hashes([HI]) != []
    guided = [engine.generate("a", Guidance(3, negative))[0].outputs for negative in (text, results[0].prompt_ids)]
    assert guided[0] == guided[1]
    assert seen(engine, "Hi", add_special_tokens=False) == "Hi"
    assert seen(engine, "<s>Hi", add_special_tokens=True) == "<s><s>Hi"


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_the_bos_and_counts_the_rest(side):
    engine, text = engine_for(llama()), "".join(map(str, range(200)))
    ids = engine.tokenizer.encode(text)
    kept = [1, *ids[-249:]] if side == "left" else ids[:250]
    cut, given, short = engine.generate([text, ids, "Hi"], Greedy(), max_new_tokens=6, truncate_prompt=side)
    assert cut.prompt_ids == given.prompt_ids == kept
    assert (cut.stats.truncated_tokens, short.stats.truncated_tokens) == (len(ids) - 250, 0)
    assert cut.outputs[0].token_ids == engine.generate([kept], Greedy(), max_new_tokens=6)[0].outputs[0].token_ids
    assert engine.score([text], [[5] * 6], truncate_prompt=side)[0].prompt_ids == kept
    assert "exceed" in seen(engine, text)
    assert "leaves no room" in seen(engine, text, max_new_tokens=255, truncate_prompt=side)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_truncated_source_has_the_whole_context_and_keeps_its_eos(side):
    (result,) = engine_for(metaspace(), family="bart").generate("x" * 300, Greedy(), truncate_prompt=side)
    assert (len(result.prompt_ids), result.prompt_ids[-1], result.error) == (256, 1, None)


def test_truncation_fits_a_draft_and_a_negative_prompt_too():
    engine, options = Engine(shared()), {"max_new_tokens": 4, "truncate_prompt": "left"}
    (result,) = engine.generate([[1] * 300], Speculative(tiny(max_position_embeddings=64)), **options)
    assert (result.error, len(result.prompt_ids)) == (None, 60)
    assert engine.generate([[1]], Guidance(2, [2] * 300), **options)[0].error is None


def test_the_tokenizers_eos_ends_an_output_if_the_model_has_it():
    tokenizer = llama()
    model = saying(tokenizer, "a", [*"Yes.", "</s>", *"And"])
    model.config.eos_token_id = model.generation_config.eos_token_id = 0
    (output,) = Engine(model, tokenizer).generate("a", Greedy(), max_new_tokens=8)[0].outputs
    assert (output.text, output.finish_reason) == ("Yes.", "eos")
    tokenizer.add_special_tokens({"eos_token": "<beyond>"})
    assert Engine(model, tokenizer).generate("a", Greedy(), max_new_tokens=8)[0].outputs[0].text == "Yes.And"


@pytest.mark.parametrize("name", ["bad_words_ids", "suppress_tokens", "begin_suppress_tokens"])
def test_a_shipped_ban_applies_until_it_is_replaced_or_cleared(name):
    def ban(*tokens):
        return [[token] for token in tokens] if name == "bad_words_ids" else list(tokens)

    def first(**options):
        return Engine(model).generate([[1]], Greedy(), max_new_tokens=1, **options)[0].outputs[0].token_ids[0]

    model = scripted_model([5])
    setattr(model.generation_config, name, ban(5, 1000))
    assert first() != 5
    assert [first(**{name: own}) for own in (None, [], ban(3))] == [5, 5, 5]
    assert (first(logits_processor=NoBadWordsLogitsProcessor([[3]])) == 5) == (name == "bad_words_ids")


@pytest.mark.parametrize("strategy", [Greedy(), BeamHF(2)], ids=repr)
def test_a_marian_that_favours_its_banned_pad_gives_none(strategy):
    model = tiny("marian")
    model.final_logits_bias[0, 0] = 100
    model.generation_config.update(bad_words_ids=[[0]], renormalize_logits=True)
    assert 0 not in Engine(model).generate([[3, 4]], strategy, max_new_tokens=4)[0].outputs[0].token_ids


@every_template
@pytest.mark.parametrize("prefill", ["It is ", "def f():\n", parts("It", " is ")], ids=repr)
def test_scoring_keeps_the_space_at_the_end_of_a_prefill(body, prefill):
    engine = engine_for(llama(), body)
    (result,) = engine.score([[HI, {"role": "assistant", "content": prefill}]], ["red"])
    text = engine.tokenizer.decode(result.prompt_ids + result.outputs[0].token_ids)
    assert text.endswith(("[assistant]It is red", "[assistant]def f():\nred"))


def test_scoring_adds_no_space_where_the_tokenizer_ends_a_prompt_with_its_eos():
    (result,) = engine_for(llama(add_eos_token=True)).score(["we\n"], ["walk"])
    assert (result.prompt_ids[-1], result.outputs[0].text) == (2, "walk")


@pytest.mark.parametrize("space", ["\n", "  "])
def test_white_space_before_a_rendered_bos_brings_no_second_one(space):
    assert seen(engine_for(llama()), f"{space}<s>Hi").count("<s>") == 1


@pytest.mark.parametrize(
    ("name", "value", "prompt"),
    [
        ("chat_template_kwargs", {"enable_thinking": False}, "Hi"),
        ("continue_final_message", True, [5, 6]),
        ("add_special_tokens", True, [5, 6]),
    ],
)
def test_an_option_that_concerns_none_of_its_prompts_is_refused(name, value, prompt):
    engine, option = engine_for(llama()), {name: value}
    for call in (
        lambda: engine.generate([prompt], Greedy(), **option),
        lambda: engine.generate([Request(prompt, **option), [HI]], Greedy()),
        lambda: engine.score([prompt], ["a"], **option),
        lambda: engine.block_hashes(prompt, **option),
    ):
        with pytest.raises(ValueError, match=f"{name} is for"):
            call()
    results = engine.generate([prompt, [HI]], Greedy(), **option) + engine.score([prompt, [HI]], ["a", "a"], **option)
    results += engine.generate([prompt], Guidance(2, [HI]), **option)
    assert [result.error for result in results] == [None] * 5


def test_keeping_special_tokens_needs_a_tokenizer():
    with pytest.raises(ValueError, match="needs a tokenizer"):
        Engine(shared()).generate([[1]], Greedy(), skip_special_tokens=False)


def test_an_argument_that_the_template_never_reads_is_named_once(caplog):
    engine = engine_for(byte_tokenizer(), start="{{ enable_thinking }}")
    arguments = {"enable_thinking": False, "thinking": False, "tools": [{"name": "f"}]}
    engine.generate([[HI], [HI]], Greedy(), chat_template_kwargs=arguments)
    assert caplog.text.count("never reads thinking, tools,") == 1
