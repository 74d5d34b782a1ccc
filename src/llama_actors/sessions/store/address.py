"""Tells a file from a database's URL. No error here quotes a URL, since it may hold a password."""

import os
import re
from dataclasses import dataclass, field
from typing import TypeAlias

from llama_actors.validation import StrPath, absolute

_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.:-]+):/", re.IGNORECASE)
"""`Path` turns a URL's two slashes into one."""
_KEYWORDS = re.compile(r"(^|\s)(dbname|password)\s*=")


@dataclass(frozen=True, slots=True)
class PostgresUrl:
    text: str = field(repr=False)


Address: TypeAlias = str | PostgresUrl
"""A string is the absolute path of a SQLite file."""


def parse_address(given: StrPath) -> Address:
    text = os.fsdecode(given)
    if not (found := _SCHEME.match(text)):
        if _KEYWORDS.search(text):
            raise ValueError("store takes PostgreSQL's settings as a URL: postgresql://user@host/database")
        return os.fsdecode(absolute(text))
    if (scheme := found[1].lower()) not in ("postgresql", "postgres"):
        raise ValueError(f"store takes a SQLite file's path or a postgresql:// URL, not a {scheme}:// URL")
    if not isinstance(given, str) or not (rest := text[found.end() :].rstrip()).startswith("/"):
        raise ValueError("a postgresql:// URL must be given as a str, with both of its slashes")
    # Otherwise part of the password would be read as a host or a database, and be shown in errors.
    if re.search("[@/?].*@", rest[1:], re.DOTALL):
        raise ValueError(
            "the store's URL is ambiguous; inside a password or any other part, write @ as %40, / as %2F "
            "and ? as %3F"
        )
    return PostgresUrl(f"postgresql:/{rest}")
