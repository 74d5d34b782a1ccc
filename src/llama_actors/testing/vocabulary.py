"""The scripted model's language: one token for each byte, and a chat template that can be read back."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, cast

from llama_actors.messages import Message, Role

START, END = 256, 257
PIECES = [*(bytes([byte]) for byte in range(256)), b"<|im_start|>", b"<|im_end|>"]

_NO_THOUGHTS = "<think></think>"
_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    f"{{% if enable_thinking is false %}}{_NO_THOUGHTS}{{% endif %}}{{% endif %}}"
)


class Prompt(str):
    """The whole text that the model was given, chat template and all."""

    messages: list[Message]
    """The role and content of each. A prompt from `complete` has none."""
    tools: list[dict[str, Any]]
    """The OpenAI-style schemas of those on offer."""

    @classmethod
    def _of(cls, tokens: Sequence[int]) -> Self:
        prompt = cls(decode(tokens))
        prompt.messages, prompt.tools = [], []
        start = None
        for at, token in enumerate(tokens):
            if token == END and start is not None:
                role, _, content = decode(tokens[start:at]).partition("\n")
                if role == "tools":
                    prompt.tools = json.loads(content)
                else:
                    prompt.messages.append(Message(cast(Role, role), content))
            if token in (START, END):
                start = at + 1 if token == START else None
        return prompt


def decode(tokens: Sequence[int]) -> str:
    return b"".join(PIECES[token] for token in tokens).decode(errors="replace")


def encode(text: str) -> list[int]:
    return list(text.encode())


def spell(reply: Message, prompt: Prompt) -> list[int]:
    """What a model would write for this reply. Like a real one, it does not think when told not to."""
    thinks = reply.reasoning and not prompt.endswith(_NO_THOUGHTS)
    calls = (
        json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        for call in reply.tool_calls
    )
    text = (
        (f"<think>{reply.reasoning}</think>" if thinks else "")
        + reply.content
        + "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    )
    return [*encode(text), END]


def write_gguf(path: Path) -> None:
    """A file with a vocabulary and no tensors, which is all that the application's side of a model reads."""
    import gguf

    # GPT-2 lists a byte as its Latin-1 character, or as the next spare one if that cannot be seen.
    spare = map(chr, itertools.count(256))
    names = [name if name.isprintable() and name != " " else next(spare) for name in map(chr, range(256))]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("script")
    writer.add_chat_template(_TEMPLATE)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*names, PIECES[START].decode(), PIECES[END].decode()])
    writer.add_token_types([gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL] * 2)
    writer.add_token_merges([f"{names[0xFE]} {names[0xFF]}"])  # There must be one. UTF-8 never has this pair.
    writer.add_bos_token_id(START)
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(False)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
