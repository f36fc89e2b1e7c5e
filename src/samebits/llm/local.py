"""Responses from a Hugging Face model in this process, with each run under another condition."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from samebits.errors import SamebitsError
from samebits.kernels.language_models import obstacles, recurrent_layers
from samebits.llm.conditions import CONDITIONS, CannotApply
from samebits.llm.engine import Engine, Request
from samebits.llm.responses import Collection, Decoding, Prompt, Run


@dataclass(frozen=True)
class Model:
    name: str
    dtype: str
    portable: bool


def collect(
    model: Model, prompts: list[Prompt], decoding: Decoding, runs: int | None, progress: Callable[[str], None]
) -> Collection:
    """Generate each prompt's response under one condition after another."""
    names, runs = list(CONDITIONS), runs or len(CONDITIONS)
    source = f"{model.name} in {model.dtype}, with {'portable' if model.portable else 'stock'} kernels"
    collection = Collection(source, prompts, [], [[] for _ in prompts], left_out=names[runs:])
    torch.set_num_threads(torch.get_num_threads())  # Setting it stops MKL from choosing, and one condition sets it.
    with contextlib.ExitStack() as stack:
        if model.portable:
            from samebits.kernels.context import portable

            stack.enter_context(portable())  # Loading computes too, such as the frequencies of rotary embeddings.
        network, tokenizer = _load(model)
        rows = [_tokens(prompt, tokenizer, network.config, decoding) for prompt in prompts]
        collection.notes += obstacles(network.config)
        engine = Engine(network, tokenizer, decoding.temperature)
        stack.enter_context(torch.inference_mode())
        for number in range(runs):
            turn, at = divmod(number - 1, len(names) - 1) if number else (0, -1)
            name = names[at + 1]
            progress(f"run {number}, {name}")
            requests = [Request(row, (decoding.seed or 0) + at, decoding.max_new_tokens) for at, row in enumerate(rows)]
            try:
                run = Run(str(number), name, CONDITIONS[name](engine, requests, turn))
            except CannotApply as reason:
                run = Run(str(number), name, str(reason), is_tested=False)
            except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
                raise SamebitsError(f"{model.name} fails under the condition {name}: {_summary(error)}") from error
            collection.runs.append(run)
            for responses, request in zip(collection.responses, requests, strict=True):
                responses.append(engine.response(request))
    return collection


def _summary(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def _load(model: Model) -> tuple[Any, Any]:
    if model.name.startswith((".", os.sep)) and not os.path.isdir(model.name):
        raise SamebitsError(f"there is no folder {model.name}")
    library: Any = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    options = {"dtype": getattr(torch, model.dtype), "attn_implementation": "sdpa", "output_loading_info": True}
    try:
        network, found = library.AutoModelForCausalLM.from_pretrained(model.name, trust_remote_code=False, **options)
        tokenizer = library.AutoTokenizer.from_pretrained(model.name, trust_remote_code=False)
    except SamebitsError:
        raise
    except Exception as error:  # The hub, the file formats and each architecture have errors of their own.
        raise SamebitsError(f"cannot load {model.name} as a causal model with SDPA: {_summary(error)}") from error
    if missing := sorted(found["missing_keys"]):
        raise SamebitsError(f"{model.name} is no causal language model: its files lack {missing[0]}")
    if kind := recurrent_layers(network.config):
        raise SamebitsError(f"{model.name} has {kind} layers, and this needs a cache of keys and values alone")
    return network.eval(), tokenizer


def _tokens(prompt: Prompt, tokenizer: Any, config: Any, decoding: Decoding) -> list[int]:
    text, is_chat = prompt.text, decoding.chat and bool(tokenizer.chat_template)
    if is_chat:
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    tokens: list[int] = tokenizer(text, add_special_tokens=not is_chat)["input_ids"]
    room = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not tokens:
        raise SamebitsError(f"prompt {prompt.id!r} has no tokens; is the model's tokenizer in its folder?")
    if room and len(tokens) + decoding.max_new_tokens > room:
        raise SamebitsError(
            f"prompt {prompt.id!r} has {len(tokens):,} tokens, and with --max-new-tokens {decoding.max_new_tokens} "
            f"that is more than the model's {room:,}"
        )
    return tokens
