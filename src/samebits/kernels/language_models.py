"""The conditions under which portable kernels give a token the same logits, however the text is batched and cached."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

from samebits.errors import ReproducibilityWarning
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import before, wrap

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


def recurrent_layers(config: Any) -> str | None:
    """The name of a kind of layer in a Hugging Face model that keeps a state other than keys and values."""
    config = config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ()) - _ATTENTION
    return min(kinds, default="state-space" if hasattr(config, "state_size") else None)


def obstacles(config: Any, *, is_padded: bool = True) -> list[str]:
    """What in such a model breaks those conditions, each as a clause."""
    found, text = [], config.get_text_config()
    if kind := recurrent_layers(config):
        found.append(f"this model's {kind} layers compute a whole text in another way than one token after another")
    elif (attention := getattr(text, "_attn_implementation", None)) not in ("sdpa", None) and is_padded:
        found.append(f"this model's {attention} attention rounds differently after padding on the left, unlike sdpa")
    rotary = str(getattr(text, "rope_parameters", ""))
    return found + [
        f"this model's rotary embeddings ({kind}) change with the longest text in a batch once that passes their "
        "original length, and no kernel can cure that"
        for kind in ("dynamic", "longrope")
        if repr(kind) in rotary
    ]


def warn_in_generate(changes: contextlib.ExitStack) -> None:
    """Of the obstacles in any model that generates, until `changes` is closed."""

    def look(model: Any, *_: Any, attention_mask: Any = None, **__: Any) -> None:
        is_padded = attention_mask is not None and not attention_mask[..., 0].all()
        for obstacle in obstacles(model.config, is_padded=is_padded):
            message = f"samebits.portable: {obstacle}; its logits repeat only for the same batch and the same calls"
            warnings.warn(message, ReproducibilityWarning, stacklevel=1)

    def install(module: Any) -> None:
        changes.callback(wrap(module.GenerationMixin, "generate", before(look)))

    changes.callback(when_imported("transformers.generation.utils", install))
