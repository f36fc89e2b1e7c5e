"""Takes what looks like a secret out of a command line, before it is written down."""

from __future__ import annotations

import re

MASK = "***"

_NAME = (
    r"(?:\b|_)(?:api|access|auth|client|private|secret)?"
    r"(?:token|secret|pass(?:word|wd|phrase)?|pwd|key|credentials?|auth(?:orization)?)"
)
_WORDS = r"(?:[A-Z][a-z]{2,}\d{0,2})+(?![A-Za-z0-9])"  # Such as the name of a class.
_OPTION = re.compile(rf"-[\w.-]*?{_NAME}", re.IGNORECASE)
_VALUE = r"""(?:(?:bearer|basic|token)\s+)?(?:"[^"]*"|'[^']*'|[^\s"',;]+)"""
#: What the first group matches stays.
_PATTERNS = [
    re.compile(rf"""({_NAME}["']?\s*[=:]\s*){_VALUE}""", re.IGNORECASE),
    re.compile(rf"((?:^|\s)-[\w.-]*?{_NAME}\s+){_VALUE}", re.IGNORECASE),  # Within the script of `sh -c`.
    re.compile(r"(\bbearer\s+)\S+", re.IGNORECASE),
    re.compile(r"(://)(?:[^/\s]+|[^/\s:]*:\S+)(?=@)"),
    re.compile(r"(://[^\s?]*\?)\S+"),
    re.compile(r"()\b(?:hf_|sk[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|ASIA|AIza|eyJ|wandb_v1_)[\w.-]{12,}"),
    re.compile(r"(^|[\s=])(?=\S*[A-Z]{3})(?=\S*[a-z])[A-Za-z0-9/+]{40}(?!\S)"),  # AWS's, which may have slashes.
    re.compile(rf"()(?<![A-Za-z0-9])(?!{_WORDS})(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{{20,}}"),
]


def masked(command: list[str]) -> list[str]:
    return [
        MASK if _OPTION.fullmatch(before) and not word.startswith("--") else _masked(word)
        for before, word in zip(["", *command], command, strict=False)
    ]


def _masked(word: str) -> str:
    for pattern in _PATTERNS:
        word = pattern.sub(rf"\1{MASK}", word)
    return word
