"""The rollout's log-probabilities and the trainer's, in TRL's GRPOTrainer."""

import contextlib
import os
import warnings
from unittest import mock

import jobs
import pytest
import torch

import samebits

PROMPTS = [
    " ".join(str(3 + (row * 5 + at * at) % 29) for at in range(length)) for row, length in enumerate((3, 300, 17, 9))
]
SIZES = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": 0, "eos_token_id": 2}
ATTENTION = {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


@pytest.fixture(autouse=True)
def own_environment():
    """TRL sends no telemetry from CI, and the Trainer sets variables that other tests must not inherit."""
    with mock.patch.dict(os.environ, CI="1"):
        yield


def train(folder, *, exact=True, steps=10, more=None, **config):
    """For each micro-batch, the trainer's log-probabilities and those of the logits that `generate` returns."""
    import datasets
    import transformers
    import trl

    rollouts, pairs = {}, []

    class Watched(samebits.trl.GRPOTrainer if exact else trl.GRPOTrainer):
        def _get_per_token_logps_and_entropies(self, model, input_ids, attention_mask, count, *args, **kwargs):
            found = super()._get_per_token_logps_and_entropies(model, input_ids, attention_mask, count, *args, **kwargs)
            for tokens, mask, scores in zip(input_ids, attention_mask.bool(), found[0].detach(), strict=True):
                ours = scores[mask[-count:]]
                pairs.append((ours, rollouts[tuple(tokens[mask].tolist())][: len(ours)]))
            return found

    def generate(*, input_ids, attention_mask, **options):
        output = usual(
            input_ids, attention_mask=attention_mask, output_logits=True, return_dict_in_generate=True, **options
        )
        new = output.sequences[:, input_ids.shape[1] :]
        scores = (torch.stack(output.logits, 1) / 0.7).log_softmax(-1).gather(-1, new[..., None])[..., 0]
        for prompt, mask, tokens, row in zip(input_ids, attention_mask.bool(), new.tolist(), scores, strict=True):
            rollouts[(*prompt[mask].tolist(), *tokens[: tokens.index(2) + 1 if 2 in tokens else None])] = row
        return output.sequences

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, **ATTENTION, initializer_range=0.2, **config)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    usual, model.generate, before = model.generate, generate, samebits.fingerprint(model)
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_generations": 2}
    options |= {"max_completion_length": 8, "temperature": 0.7, "learning_rate": 0.01, "max_steps": steps} | (
        more or {}
    )
    arguments = trl.GRPOConfig(folder, use_cpu=True, bf16=True, logging_steps=1, save_strategy="no", **options)
    trainer = Watched(
        model,
        lambda completions, **_: [float(sum(map(ord, each))) for each in completions],
        arguments,
        prompts := datasets.Dataset.from_dict({"prompt": PROMPTS}),
        prompts.take(2),
        processing_class=jobs.tokenizer(),
    )
    with contextlib.nullcontext() if exact else samebits.portable():
        trainer.train()
    assert samebits.fingerprint(model) != before
    return [torch.cat(side) for side in zip(*pairs, strict=True)], trainer.state.log_history


def test_ten_steps_in_bfloat16_have_equal_log_probabilities(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", samebits.ReproducibilityWarning)
        (ours, rollout), logs = train(tmp_path)
    assert len(ours) > 300 and torch.equal(ours, rollout)
    assert [each["sampling/differing_logps"] for each in logs[:10]] == [0] * 10
    (stock, rollout), _ = train(tmp_path, exact=False, steps=1)
    assert not torch.equal(stock, rollout) and torch.allclose(stock, rollout, atol=0.5)


def test_a_difference_is_said_unless_the_weights_have_moved(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", samebits.ReproducibilityWarning)
        train(tmp_path, steps=2, more={"num_iterations": 2, "eval_strategy": "steps", "eval_steps": 1})
    with pytest.warns(samebits.ReproducibilityWarning, match=r"\d+ of \d+ log-probabilities differ"):
        train(tmp_path, steps=1, attention_dropout=0.5)


def test_generating_with_a_model_that_depends_on_its_batch_warns():
    import transformers

    def said(config, mask, **options):
        model, mask = transformers.AutoModelForCausalLM.from_config(config, **options), torch.tensor([mask])
        with warnings.catch_warnings(record=True) as caught, samebits.portable():
            warnings.simplefilter("always")
            model.generate(mask * 5, attention_mask=mask, max_new_tokens=2)
        return " ".join(str(each.message) for each in caught if each.category is samebits.ReproducibilityWarning)

    llama = transformers.LlamaConfig(**SIZES, **ATTENTION)
    gemma, usual = transformers.Gemma2Config(**SIZES, **ATTENTION), transformers.GenerationMixin.generate
    assert "eager attention rounds differently after padding" in said(gemma, [0, 1], attn_implementation="eager")
    assert not said(gemma, [1, 1], attn_implementation="eager") and not said(llama, [0, 1])
    assert "one token after another" in said(transformers.MambaConfig(**SIZES), [1, 1])
    assert transformers.GenerationMixin.generate is usual
