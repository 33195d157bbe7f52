"""What a reward model reads for a prompt and a text."""

from typing import Any

from decodelab.engine.inputs import prompts
from decodelab.engine.inputs.options import Options
from decodelab.engine.inputs.request import Prompt
from decodelab.engine.text import chat

_CLOSED = Options(continue_final_message=False)
_WITHOUT_NEXT_TURN = Options(continue_final_message=False, chat_template_kwargs={"add_generation_prompt": False})


def default(tokenizer: Any, prompt: Prompt, text: str) -> Prompt:
    """The text as the assistant's message or, without a chat template, after the prompt."""
    if isinstance(prompt, str):
        if not tokenizer.chat_template:
            return prompt + text
        prompt = [{"role": "user", "content": prompt}]
    if not chat.is_chat(prompt):
        raise ValueError(
            "a reward model cannot read a prompt of token ids, which are another model's; give it a format"
        )
    messages = chat.checked_messages(prompt)
    answer = chat.as_string(messages.pop()) if chat.is_continued(messages[-1], None) else {"content": ""}
    messages.append(answer | {"role": "assistant", "content": answer["content"] + text})
    if tokenizer.chat_template:
        return messages
    return "\n\n".join(str(chat.as_string(message)["content"]) for message in messages)


def encoded(tokenizer: Any, whole: Prompt) -> list[int]:
    """Text, token ids, or the messages of a chat that is over."""
    if not (isinstance(whole, str) or chat.is_chat(whole) or prompts.as_ids(whole) is not None):
        raise TypeError(f"format must return a string, chat messages or token ids, not {whole!r:.80}")
    opens_a_turn = "add_generation_prompt" in str(tokenizer.chat_template)
    return prompts.encode(tokenizer, whole, _WITHOUT_NEXT_TURN if opens_a_turn else _CLOSED)
