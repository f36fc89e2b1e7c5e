"""The hash behind every digest: 64 bits of XXH3."""

from __future__ import annotations

from typing import Any

try:
    from xxhash import xxh3_64 as hasher
    from xxhash import xxh3_64_intdigest as hash_number

    NAME = "xxh3-64"
except ImportError:  # The target runs in an environment of its own. All its trials fall back alike.
    import hashlib

    NAME = "blake2b-64"

    def hasher(data: Any = b"") -> Any:  # type: ignore[no-redef]
        return hashlib.blake2b(data, digest_size=8)

    def hash_number(data: Any) -> int:  # type: ignore[misc]
        return int(hasher(data).hexdigest(), 16)


def hash_text(text: str) -> str:
    """As 16 hex digits."""
    return f"{hash_number(text.encode(errors='surrogatepass')):016x}"


__all__ = ["NAME", "hash_number", "hash_text", "hasher"]
