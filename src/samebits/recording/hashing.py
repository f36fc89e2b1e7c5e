"""The hash behind every digest: 64 bits of XXH3."""

from __future__ import annotations

from typing import Any

try:
    from xxhash import xxh3_64 as hasher
    from xxhash import xxh3_64_hexdigest as hash_bytes
except ImportError:  # The target runs in an environment of its own. All its trials fall back alike.
    import hashlib

    def hasher(data: Any = b"", seed: int = 0) -> Any:  # type: ignore[no-redef]
        return hashlib.blake2b(data, digest_size=8, salt=seed.to_bytes(8, "little"))

    def hash_bytes(data: Any, seed: int = 0) -> str:  # type: ignore[misc]
        return str(hasher(data, seed).hexdigest())


def hash_text(text: str) -> str:
    return hash_bytes(text.encode(errors="surrogatepass"))


__all__ = ["hash_bytes", "hash_text", "hasher"]
