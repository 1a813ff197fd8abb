"""Tuples as keys, such that a tuple's prefix is its key's prefix."""

from urllib.parse import quote, unquote


def join(*parts: object) -> str:
    """End each part with a slash, and escape the slashes inside it."""
    return "".join(quote(str(part), safe=" :@|") + "/" for part in parts)


def split(key: str) -> tuple[str, ...]:
    """Undo `join`."""
    return tuple(unquote(part) for part in key.split("/")[:-1])
