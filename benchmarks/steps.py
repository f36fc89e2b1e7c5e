"""Training steps of five models, for the speed of portable mode.

    python steps.py NAME [portable] [compiled] [STEPS]

Prints the median seconds of a step after the first three, and a digest of the weights.
"""

import contextlib
import statistics
import sys
import time

import torch
import torch.nn.functional as F
import workloads

import samebits


def llama():
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=2000, num_hidden_layers=4, use_cache=False, **sizes)
    tokens = torch.randint(2000, (4, 128))
    return transformers.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens}


def convnext():
    import transformers

    config = transformers.ConvNextConfig(hidden_sizes=[48, 96, 192, 384], depths=[2, 2, 2, 2], num_labels=10)
    inputs = {"pixel_values": torch.randn(4, 3, 96, 96), "labels": torch.randint(10, (4,))}
    return transformers.ConvNextForImageClassification(config), inputs


def lstm():
    return torch.nn.LSTM(128, 256, 2, batch_first=True), {"input": torch.randn(16, 64, 128)}


def stepper(name, is_compiled=False):
    """The model, and the function that trains it for one step. Only the model is compiled."""
    torch.manual_seed(0)
    model, *data = (globals().get(name) or getattr(workloads, name))()
    optimizer, forward = torch.optim.AdamW(model.parameters()), torch.compile(model) if is_compiled else model

    def step():
        optimizer.zero_grad()
        if len(data) == 1:
            forward(**data[0])[0].mean().backward()
        else:
            F.cross_entropy(forward(data[0]).flatten(0, -2), data[1].flatten()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return model, step


def main():
    name, *options = sys.argv[1:]
    steps, seconds = next((int(each) for each in options if each.isdigit()), 600 if name == "mlp" else 30), []
    with samebits.portable() if "portable" in options else contextlib.nullcontext():
        model, step = stepper(name, "compiled" in options)
        for _ in range(steps):
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
    print(f"{statistics.median(seconds[3:]):.6f} {samebits.fingerprint(model)}")


if __name__ == "__main__":
    main()
