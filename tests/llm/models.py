"""Tiny models with random weights, saved as a hub would have them."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SIZES = {"hidden_size": 64, "intermediate_size": 300, "num_hidden_layers": 2, "num_attention_heads": 4}
SHARED = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256, "initializer_range": 0.3}
FACTORS = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 100, **FACTORS}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(n_embd=64, n_layer=2, n_head=4, n_positions=400, **SHARED),
    "llama": lambda: transformers.LlamaConfig(num_key_value_heads=2, **SIZES, **SHARED),
    "longrope": lambda: transformers.LlamaConfig(rope_parameters=dict(LONG_ROPE), **SIZES, **SHARED),
    "sliding": lambda: transformers.MistralConfig(num_key_value_heads=2, sliding_window=9, **SIZES, **SHARED),
}


def tiny(kind):
    torch.manual_seed(0)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: at for at, letter in enumerate([*letters, "<end>"])}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")
    if kind == "llama":
        tokenizer.chat_template = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).eval(), tokenizer


def saved(kind, folder):
    model, tokenizer = tiny(kind)
    model.generation_config.do_sample = True  # Or a server would pay no heed to a temperature.
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return str(folder)
