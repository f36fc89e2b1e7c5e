"""Finds secrets by the name before them, or by their look.

A command line holds only values, so there the benefit of the doubt goes to the secret. Other text is mostly prose,
source code, paths and digests, and there it goes to the text.
"""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from samebits.masking import names

MASK = "***"
#: Values that stand where a secret could, and are none.
PLACEHOLDERS = (
    *("true", "false", "none", "null", "bool", "int", "str", "string"),
    *("default", "disabled", "dummy", "empty", "enabled", "offline", "required", "unknown", "unused"),
)


class Found(NamedTuple):
    """Where a secret stands, and whether that is more than a guess."""

    start: int
    end: int
    is_sure: bool


_PLAIN_PIECE = re.compile(r"\d*|(?:[A-Z]?[a-z]+(?:[A-Z][a-z]{2,})*|[A-Z]+)(?:\d{1,4}[a-z]?)?")
_FILE = re.compile(r"[\w./~-]+\.(?:json|ya?ml|toml|txt|pem|ini|cfg|py)")
_REFERENCE = re.compile(r"\$(?:[A-Z_][A-Z0-9_]*|\{\w+\}|\(.*)|(?:\w+ )?\{[\w.]+\}")
_EXPRESSION = re.compile(r"[A-Za-z_][\w.]*[(\[].*|[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)+|[(\[{<].*")

_NAME = rf"(?<![\w.-])(?=[\w.-]{{0,80}}?(?i:{names.HINTS}))(?P<name>[\w.-]{{2,100}})(?![\w.-])"
#: A name, and what joins it to a value: in a list of words, with a type, as in a dict, or as on a command line.
_NAMED = re.compile(
    rf"""{_NAME}(?P<link>["'], ?(?=["'])|: \w+ = |(?:\\?["']\]?)?[ \t]*(?:==(?= )|[=:])[ \t]*|[ \t]+)"""
)
_SCHEME = r"(?:(?i:bearer|basic|token)[ \t]+)?"
_QUOTED = r""""(?:\\.|[^"\\\n])*"|'(?:'"'"'|\\.|[^'\\\n])*'"""
_LITERAL = re.compile(rf"""[bfr]?({_QUOTED})(?![\w"'])""")
#: One word for a shell. A semicolon that a space does not follow may well be part of a password.
_SHELL_WORD = re.compile(rf"""{_SCHEME}(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|[;&|]+(?=[^\s;&|])|[^\s;&|])+""")
_UNQUOTED = re.compile(r"""(?:\\"|[^"'])+""")
_UP_TO_SPACE = re.compile(rf"{_SCHEME}\S+")
_NEXT_FIELD = re.compile(r"[,;&][\w.-]+=(?!=|$)")
_SCRIPT_OPTION = re.compile(r"-[a-z]{0,3}c|--(?:prepare|resume-args|wrap|command|cmd)")

#: The first group of each is the secret.
_SHAPES = [
    re.compile(r"://([^/\s\"']+|[^/\s:\"']*:(?!\d+/)(?:(?!://)\S)+)(?=@)"),
    re.compile(r"[?&](?i:sig|[\w-]*signature)=([^&\s\"']+)"),
    re.compile(r"\b((?:gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AIza|eyJ|wandb_v1_)[\w-]{12,}(?:\.[\w-]{8,})*)"),
    re.compile(r"\b((?:hf_|sk[-_])(?=[\w-]{0,200}?[A-Za-z0-9]{20})[\w-]+|(?:AKIA|ASIA)[A-Z0-9]{12,}\b)"),
    re.compile(r"\b(?i:bearer)[ \t]+(?![A-Za-z][a-z]{0,13}\b)([\w.~+/=-]+)"),
    re.compile(r"://(?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks)/([\w/-]+)"),
    re.compile(r"""(?i:auth) ?[=(] ?\(?["'][^"'\n]*["'], ?["']([^"'\n]+)"""),  # A user and a password.
    re.compile(r"(?s)PRIVATE KEY-----(?:\s|\\n)*([A-Za-z0-9+/]{20}.*?)(?=\s*-----END|\Z)"),
]
_COMMAND_SHAPES = [
    re.compile(r"\b(?i:bearer)\s+([^\s\"']+)"),
    re.compile(r"(?:^|\s)(?:-u|--user)\s+[^\s:]+:(?!\d+(?!\S))([^\s\"']+)"),
    re.compile(r"://(?:(?!://)[^\s?])*\?([^\s\"']+)"),
]
_CLASS_NAME = r"(?:[A-Z][a-z]{2,}\d{0,2})+[A-Z]{0,3}(?![A-Za-z0-9])"
_GUESSES = [
    re.compile(r"(?<![\w/])((?:hf_|sk[-_])(?=[\w-]{0,200}?[A-Za-z0-9]{14})[\w-]+)"),
    re.compile(r"(?:^|[\s=])(?=\S*[A-Z]{3})(?=\S*[a-z])([A-Za-z0-9/+]{40})(?!\S)"),  # AWS's, which may have slashes.
    re.compile(rf"(?<![A-Za-z0-9])(?!{_CLASS_NAME})(?=[A-Za-z]*\d)(?=\d*[A-Za-z])([A-Za-z0-9]{{20,}})"),
]


def is_plain(value: str) -> bool:
    """Whether it is made of words and numbers, as `layer1.weight` is."""
    return all(_PLAIN_PIECE.fullmatch(piece) for piece in re.split(r"[-_. /]", value))


def is_path(value: str) -> bool:
    """Whether it names a file, which may hold a secret but is none."""
    return bool(_FILE.fullmatch(value)) or os.path.isfile(value) or ("/" in value and os.path.exists(value))


def by_shape(text: str) -> Iterator[Found]:
    """The credentials in URLs, and the keys whose form gives them away."""
    for shape in _SHAPES:
        for match in shape.finditer(text):
            yield Found(*match.span(1), True)


def after_names(command: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each word of a command line, after the option whose value it may be. That is mostly the word before it."""
    before = ""
    for word in command:
        yield before, word
        is_sure = names.secrecy(word) == names.SURELY
        if before.startswith("-") and before.endswith("s") and names.secrecy(before) and not word.startswith("-"):
            continue  # --api-keys A B
        is_setting = re.fullmatch(r"\w+(\.\w+)+|[A-Z_]+", word)  # --opts WANDB.API_KEY A
        before = f"--{word}" if is_sure and is_setting else word


def in_word(before: str, word: str) -> Iterator[Found]:
    """The secrets in one word of a command line, which may be a whole script."""
    name, equals, value = word.partition("=")
    is_script = bool(_SCRIPT_OPTION.fullmatch(name if equals and name.startswith("--") else before))
    if re.fullmatch(r"-[\w.-]+", before) and names.secrecy(before) and not word.startswith("--"):
        name, value = before, word
    elif before in ("-u", "--user") and re.fullmatch(r"[^\s:]+:(?!\d+$).+", word):
        name, value = "password", word.partition(":")[2]
    elif is_script or not re.fullmatch(r"[+~]*[\w.-]+", name):
        name = ""
    if value and names.secrecy(name):
        if not is_path(value):
            yield Found(len(word) - len(value), len(word), names.secrecy(name) == names.SURELY)
        return
    yield from _named_in_word(word, is_script)
    yield from by_shape(word)
    for shape in _COMMAND_SHAPES:
        for match in shape.finditer(word):
            yield Found(*match.span(1), False)
    for guess in _GUESSES:
        for match in guess.finditer(word):
            if not _is_public(f"{before} {word[: match.start(1)]}", match[1], word[match.end(1) :]):
                yield Found(*match.span(1), False)


def _named_in_word(word: str, is_script: bool) -> Iterator[Found]:
    for match in _NAMED.finditer(word):
        start, link = match.end(), match["link"]
        level = _secrecy_at(match)
        if not level or not (value := _SHELL_WORD.match(word, start)) or (link.isspace() and value[0][:2] == "--"):
            continue
        end = value.end()
        if literal := _LITERAL.match(word, start):
            end = literal.end() if word[literal.end() :][:1] in ",;)]} " else end
        elif (closed := _end_of_quotation(match)) is not None:
            end = closed
        elif not is_script and not link.isspace() and not re.search(r"\s", word[: match.start()]):
            following = _NEXT_FIELD.search(word, start)  # One of several fields, as in a connection string.
            end = following.start() if following else len(word)
        secret = word[start:end].strip("\"'")
        is_code = is_script and level == names.MAYBE and not match["name"].startswith("-") and _is_code(match, secret)
        if secret and not (is_code or is_path(secret) or _REFERENCE.fullmatch(secret)):
            yield Found(start, end, level == names.SURELY)


def _is_code(match: re.Match[str], value: str) -> bool:
    return not match["name"].isupper() and (is_plain(value.rstrip(",)")) or bool(_EXPRESSION.fullmatch(value)))


def _is_public(before: str, value: str, after: str) -> bool:
    """Whether what looks random is a commit, a digest or part of a path."""
    head, tail = re.split(r"[\s=]", before)[-1], re.split(r"\s", after)[0]
    if "://" in head:
        return False
    name = re.split(r"[\s=]", before.removesuffix(head).rstrip(" ="))[-1]
    whole = head + value + tail
    is_in_path = "/" in head + tail or bool(re.search(r"\.\w{1,11}$", tail))
    return is_in_path or head.endswith(("@", "sha256:")) or names.is_public(name) or os.path.exists(whole)


def in_text(text: str, known: Container[str]) -> Iterator[Found]:
    """The secrets in any other text. One of the `known` values is taken after a secret's name, however short it is."""
    for found in (*by_shape(text), *_named_in_text(text, known)):
        for part in _UNQUOTED.finditer(text, found.start, found.end):  # A command in the text keeps its quotes.
            if not part[0].isspace():
                yield Found(*part.span(), found.is_sure)


def _named_in_text(text: str, known: Container[str]) -> Iterator[Found]:
    for match in _NAMED.finditer(text):
        if not (level := _secrecy_at(match)):
            continue
        start, closed = match.end(), _end_of_quotation(match)
        literal = _LITERAL.match(text, start) if closed is None else None
        if literal and literal[1][1].isspace():  # Its quote ends the word that has the name.
            continue
        if literal:
            start, end = literal.start(1) + 1, literal.end(1) - 1
        elif closed is not None:
            end = closed
        elif value := _UP_TO_SPACE.match(text, start):
            following = _NEXT_FIELD.search(text, start, value.end())
            end = following.start() if following else start + len(value[0].rstrip(",;:.)]}\"'"))
        else:
            continue
        secret = text[start:end]
        if secret in known or (secret and _is_secret(match, level, secret, text[end : end + 1], bool(literal))):
            yield Found(start, end, level == names.SURELY)


def _is_secret(match: re.Match[str], level: int, value: str, after: str, is_quoted: bool) -> bool:
    name, link = match["name"], match["link"]
    if value.lower() in PLACEHOLDERS or _REFERENCE.fullmatch(value) or is_path(value):
        return False
    if name.startswith("-"):  # Prose has options too: "pass --token to log in".
        return "=" in link or not (value.startswith("-") or (not is_quoted and re.fullmatch(r"[a-z]{1,8}", value)))
    if not is_quoted and (link.endswith("= ") or _EXPRESSION.fullmatch(value)):
        return False
    if level == names.MAYBE or names.is_any_token(name):
        is_variable = name.isupper() and link == "=" and not is_quoted
        return is_variable or (len(value) >= 8 and value.isascii() and " " not in value and _is_jumble(value))
    if is_quoted or not is_plain(value) or re.match(r"(?i:bearer|basic|token)\s", value):
        return True
    if link == "=":  # A bare word may be a variable that is passed to a function.
        return name.isupper() or after not in (",", ")")
    return after in ("", "\n") and not value.isdigit()


def _is_jumble(value: str) -> bool:
    return not is_plain(value) and any(map(str.isdigit, value)) and any(map(str.isalpha, value))


def _secrecy_at(match: re.Match[str]) -> int:
    name, link = match["name"], match["link"]
    if (link.isspace() or "," in link) and not name.startswith("-"):
        return names.NO
    if match.string.endswith("/", 0, match.start()) and ":" in link:  # A path, and what is said about it.
        return names.NO
    if match.string.endswith("/", 0, match.start()) and names.secrecy(name) == names.MAYBE:  # data/key=3/part-0
        return names.NO
    return names.secrecy(name)


def _end_of_quotation(match: re.Match[str]) -> int | None:
    """Where a quotation closes that has opened just before the name, as in '--password=a b'."""
    if match.start() == 0 or re.search("[\"']", match["link"]) or match["link"].isspace():
        return None
    quotation = re.compile(_QUOTED).match(match.string, match.start() - 1)
    if not quotation or quotation.end() <= match.end() or (quotation[0][0] == '"' and "' " in quotation[0]):
        return None  # In the last case, the two marks stand in different words of a command.
    return quotation.end() - 1
