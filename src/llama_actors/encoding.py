"""Lets msgspec encode every value that the checks at the boundary accept."""

from collections.abc import Iterable, Mapping


def as_builtin(value: object) -> object:
    """An `enc_hook`. msgspec validates a subclass of `str`, such as NumPy's, but will not encode one."""
    match value:
        case str():
            return str.__str__(value)  # Its characters, whatever its own `__str__` would say.
        case int():
            return int(value)
        case float():
            return float(value)
        case Mapping():
            return dict(value)
        case Iterable():
            return list(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be encoded")
