"""How each family of models writes reasoning and tool calls: to prompt, constrain and parse them."""

from llama_actors.chat.formats.choice import choose_format
from llama_actors.chat.formats.format import Format
from llama_actors.chat.formats.parser import Parser

__all__ = ["Format", "Parser", "choose_format"]
