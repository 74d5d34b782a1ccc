"""Turns types, JSON schemas, regular expressions and grammars into grammars for llguidance."""
