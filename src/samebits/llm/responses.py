"""What each of the three inputs gives."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Prompt:
    id: str
    text: str | None = None
    expected: str | None = None


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float
    seed: int | None
    #: Whether a prompt is a user's message, where the model knows of such.
    chat: bool


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    #: The digest of the logits that it was chosen from, and by how much it beat the next best.
    logits: str
    margin: float


@dataclass(frozen=True)
class Response:
    text: str
    tokens: tuple[Token, ...] | None = None
    #: What a server has split off as the model's thinking.
    reasoning: str = ""

    @property
    def whole(self) -> str:
        """All that the model generated. Agreement is about this, and the answer is looked for in the text."""
        return f"<think>{self.reasoning}</think>{self.text}" if self.reasoning else self.text


@dataclass(frozen=True)
class Failure:
    reason: str


@dataclass(frozen=True)
class Run:
    name: str
    #: For a model in this process: the condition that was changed, and how, or why it could not be.
    condition: str | None = None
    detail: str = ""
    is_tested: bool = True


@dataclass
class Collection:
    source: str
    prompts: list[Prompt]
    runs: list[Run]
    #: For each prompt, one for each run.
    responses: list[list[Response | Failure]]
    notes: list[str] = field(default_factory=list)
    #: The conditions that there were too few runs for.
    left_out: list[str] = field(default_factory=list)
