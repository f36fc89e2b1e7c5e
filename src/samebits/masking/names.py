"""Which names of options, variables and fields announce a secret."""

from __future__ import annotations

import functools
import re

#: A `password` is surely one. A `key` may as well be that of a dict.
NO, MAYBE, SURELY = range(3)
#: Every name that announces a secret has one of these in it.
HINTS = "token|secret|pass|pw|key|cred|auth|cookie|pat"


def _any_of(words: str) -> frozenset[str]:
    return frozenset(words.split())


_ALWAYS = _any_of("password passwords passwd passphrase secret secrets credential credentials creds authorization")
_SOMETIMES = _any_of("token key pass pwd pw auth cookie")
#: With one of these, a key or a token is a secret.
_OWNERS = _any_of(
    """access account admin anthropic api app auth aws azure bearer bot client comet db encryption gh github gitlab hf
    hub huggingface license master mlflow mysql neptune oauth openai private redis refresh session signing slack smtp
    ssh user wandb"""
)
#: After one of these, it is not.
_OTHER_USES = _any_of(
    """answer audio backward blank bos cache caption class cls column config context data dict doc end eod eos eot
    feature first foreign forward group high id image img index input instance join label last loss low mask max metric
    min model monitor multi new next num one output pad padding partition per placeholder primary prompt public query
    response reward second sep single sort source special split src start state stop target text tgt two unk video
    action checkpoint ckpt cond dataset ema embedding goal hidden initializer layer obs observation pooling weights"""
)
#: A name that ends in one of these says something about a secret, and is not the secret.
_ABOUT = _any_of(
    """backend bits budget command count dim dir directory enabled endpoint env error expiry file filename folder format
    header helper id ids index len length limit manager method mode name path port prefix prob provider rate required
    size sock socket source stdin store timeout ttl type uri url user username var variable"""
)
#: These only tell one of several from the others.
_WHICH = _any_of("a b backup base dev new old prod production read ro rw staging str string test v val value write")
#: What follows one of these may look random, and is no secret.
_PUBLIC = _any_of(
    """arch architecture backbone branch checkout checkpoint checksum ckpt commit data dataset digest dir file
    fingerprint folder hash id md model name out output path ref resume rev revision run seed sha tag uuid version"""
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_RUN_TOGETHER = re.compile(
    rf"(.+?)(password|passwd|secret|token)|({'|'.join(sorted(_OWNERS | _ALWAYS))})(keys?|pass|pwd|auth)"
)


@functools.lru_cache(maxsize=1 << 12)
def secrecy(name: str) -> int:
    """NO, MAYBE or SURELY, for a name such as `--hfToken`, `db.password2` or `PGPASSWORD`."""
    words = _words(name)
    if not words or words[0] == "no" or (words[-1] in _ABOUT and words[-2:] != ["key", "id"]):
        return NO
    has_owner = not _OWNERS.isdisjoint(words[:-1])
    if not _ALWAYS.isdisjoint(words) or (has_owner and words[-1] == "pat"):
        return SURELY
    for at, word in enumerate(words):
        before = words[at - 1] if at else ""
        if word in ("key", "keys", "token") and before in ("api", "access", "auth"):
            return SURELY
        if word in _SOMETIMES and before not in _OTHER_USES:
            rest = words[at + 1 :]
            if _WHICH.issuperset(rest) or (word in ("key", "token") and _OWNERS.issuperset(rest)):
                return SURELY if word == "token" or not _OWNERS.isdisjoint([before, *rest]) else MAYBE
    return NO


def is_any_token(name: str) -> bool:
    """Whether it names a token without saying whose, so that in source code it may be a language model's."""
    words = _words(name)
    return words[-1:] == ["token"] and _OWNERS.isdisjoint(words) and _ALWAYS.isdisjoint(words)


def is_public(name: str) -> bool:
    """Whether it announces a commit, a digest, a path or the like."""
    return not _PUBLIC.isdisjoint(_words(name)[-1:])


def _words(name: str) -> list[str]:
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(name.rpartition(".")[2])):
        found = _RUN_TOGETHER.fullmatch(word)
        words += list(filter(None, found.groups())) if found else [word]
    return words
