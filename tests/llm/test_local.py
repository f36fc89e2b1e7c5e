"""Models in this process. The real ones are downloaded."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
import transformers
from models import saved, tiny

import samebits
from samebits import fingerprint
from samebits.llm.conditions import CONDITIONS
from samebits.llm.engine import Engine, Request
from samebits.llm.metrics import score
from samebits.llm.responses import Collection, Prompt, Response, Run, Token

sweep = pytest.mark.sweep
PROMPTS = Path(__file__).parents[2] / "benchmarks/prompts.txt"
TEXTS = ["Hi", "The quick brown fox jumps", "A longer one, " * 23, "x"]
REAL = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def generated(model, tokenizer, texts, **options):
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(texts, return_tensors="pt", padding=True, padding_side="left")
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": tokenizer.pad_token_id, **options}
    out = model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **options)
    return out.sequences[:, inputs.input_ids.shape[1] :], torch.stack(out.logits, 1)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "sliding"])
def test_every_condition_computes_what_generate_does(kind):
    model, tokenizer = tiny(kind)
    with samebits.portable(), torch.no_grad():
        expected = [generated(model, tokenizer, [text])[0][0].tolist() for text in TEXTS]
        logits = set()
        for turn, condition in enumerate(CONDITIONS.values()):
            requests = [Request(tokenizer(text).input_ids, 0, 6) for text in TEXTS]
            condition(Engine(model, tokenizer, 0), requests, turn % 3)
            assert [[token.id for token in request.tokens] for request in requests] == expected
            logits.add(tuple(token.logits for request in requests for token in request.tokens))
    assert len(logits) == 1 and len(set(*logits)) == sum(map(len, expected))


def test_each_condition_gives_the_model_other_calls():
    model, tokenizer = tiny("llama")
    calls, seen = [], set()

    def note(module, arguments, named):
        calls.append((named["input_ids"].shape, named["attention_mask"].shape, torch.get_num_threads()))

    model.register_forward_pre_hook(note, with_kwargs=True)
    for condition in CONDITIONS.values():
        with torch.no_grad():
            condition(Engine(model, tokenizer, 0), [Request(list(range(40)), 0, 6)], 0)
        seen.add(tuple(calls))
        calls.clear()
    assert len(seen) == len(CONDITIONS) - 1  # One is a repeat.


def test_stock_kernels_change_the_logits_and_portable_ones_do_not(llm, tmp_path):
    Path("p.txt").write_text("\n".join(TEXTS))
    options = "--model", saved("llama", tmp_path / "model"), "--prompts", "p.txt", "--max-new-tokens", 5
    stock = llm(*options)
    changed = {each["condition"]: each["logits_changed"] for each in stock["conditions"]}
    assert stock["logits_identical"] < 1 and changed["all"] > 0 and changed["repeat"] == 0
    cured = llm(*options, "--portable", "--dtype", "bfloat16", "--temperature", 0.8, "--seed", 3, "--runs", 3)
    assert [cured[key] for key in ("verdict", "prompts", "runs", "tar_raw", "logits_identical")] == [
        "reproducible", 4, 3, 1, 1
    ]  # fmt: skip
    assert "padding" in cured["notes"][0]


def test_what_cannot_run_is_named(llm, tmp_path):
    folder = saved("gpt2", tmp_path / "model")
    Path("p.txt").write_text("short\n" + "long" * 100)
    assert "prompt '2' has 400 tokens" in llm("--model", folder, "--prompts", "p.txt")["reason"]
    assert "no folder" in llm("--model", "./gone", "--prompts", "p.txt")["reason"]
    assert "cannot load" in llm("--model", tmp_path, "--prompts", "p.txt")["reason"]
    Path("p.txt").write_text("x")
    report = llm("--model", folder, "--prompts", "p.txt", "--max-new-tokens", 1)
    untested = [each["condition"] for each in report["conditions"] if each["logits_changed"] is None]
    assert untested == ["chunked-prefill", "prefix-cache", "continuous-batching"]


def test_a_model_whose_function_depends_on_the_batch_is_not_passed(llm, tmp_path):
    Path("p.txt").write_text(TEXTS[1] + "\n" + TEXTS[2])
    options = "--prompts", "p.txt", "--portable", "--max-new-tokens", 3, "--runs", 2
    report = llm("--model", saved("longrope", tmp_path / "model"), *options)
    assert report["logits_identical"] < 1 and "(longrope)" in report["notes"][-1]


def test_the_first_token_that_differs_and_its_margin():
    def response(*tokens):
        return Response("".join(token[1] for token in tokens), tuple(Token(*token) for token in tokens))

    first = response((1, "a", "p", 9), (2, "b", "q", 0.25), (3, "c", "r", 9))
    late = response((1, "a", "p", 9), (2, "b", "x", 0.5), (4, "d", "y", 1))
    early = response((1, "a", "z", 9), (5, "e", "x", 0.0))
    found = score(Collection("", [Prompt("1")], list(map(Run, "012")), [[first, late, early]]), re.compile("a"))
    [divergence] = found.unstable
    assert (divergence.position, divergence.runs, divergence.tokens, divergence.distinct) == (
        1,
        ("0", "2"),
        ("b", "e"),
        3,
    )
    assert (divergence.logits_agree, divergence.margins, found.answers.value) == (False, (0.25, 0.0), 1)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [5, 3, 2, 0]),
        ({"temperature": 0.5}, [25, 9, 4, 0]),
        ({"top_k": 2}, [5, 3, 0, 0]),
        ({"top_p": 0.7}, [5, 3, 0, 0]),
        ({"temperature": 0}, [1, 0, 0, 0]),
    ],
    ids=str,
)
def test_the_sampler_draws_from_the_softmax(options, weights):
    sampler, scores = samebits.Sampler(range(1000), **options), torch.tensor([5.0, 3, 2, 0]).log().expand(1000, 4)
    first, second = (sampler(torch.zeros(1000, length), scores).argmax(1) for length in (1, 2))
    expected = torch.tensor(weights) / sum(weights)
    assert (torch.cat([first, second]).bincount(minlength=4) / 2000 - expected).abs().max() < 0.035
    assert abs((first == second).float().mean() - expected.square().sum()) < 0.05


def test_the_sampler_gives_each_row_its_own_stream_in_generate():
    model, tokenizer = tiny("llama")
    before, sampler = torch.get_rng_state(), samebits.Sampler([7], temperature=3)
    alone = generated(model, tokenizer, TEXTS[:1], logits_processor=[sampler])[0][0]
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(generated(model, tokenizer, TEXTS[:1], logits_processor=[sampler])[0][0], alone)
    processors = [samebits.Sampler([1, 7, 8], temperature=3)]
    rows = generated(model, tokenizer, [TEXTS[1], *TEXTS[:1] * 2], logits_processor=processors, do_sample=True)[0]
    assert torch.equal(rows[1], alone) and not torch.equal(rows[2], alone)
    CONDITIONS["alone"](Engine(model, tokenizer, 3), requests := [Request(tokenizer(TEXTS[0]).input_ids, 7, 6)], 0)
    assert [token.id for token in requests[0].tokens] == alone.tolist()
    with pytest.raises(ValueError, match="1 seeds, but the batch has 2 rows"):
        generated(model, tokenizer, TEXTS[:2], logits_processor=[sampler])


def test_a_seeds_noise_never_changes():
    assert samebits.Sampler(range(4))(torch.zeros(4, 1), torch.zeros(4, 1000)).argmax(1).tolist() == [
        448,
        297,
        703,
        453,
    ]


def invariances(model, tokenizer, texts):
    """Whether a row is the same alone as in a batch, and token by token as in one pass."""
    tokens, logits = generated(model, tokenizer, texts[:1])
    prompt = tokenizer(texts[0], return_tensors="pt").input_ids
    whole = model(torch.cat([prompt, tokens[:, :-1]], 1)).logits[:, prompt.shape[1] - 1 :]  # With gradients.
    in_batch = generated(model, tokenizer, texts)[1][:1, : tokens.shape[1]]
    return fingerprint(in_batch) == fingerprint(logits), fingerprint(whole.float()) == fingerprint(logits)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["gpt2", "llama", *(pytest.param(name, marks=sweep) for name in REAL)])
def test_plain_generate_is_batch_invariant_and_equals_one_pass(name, dtype):
    texts = PROMPTS.read_text().splitlines()[-3:] if name in REAL else TEXTS[1:]
    with samebits.portable():
        if name in REAL:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        else:
            model, tokenizer = tiny(name)
        assert invariances(model.to(getattr(torch, dtype)), tokenizer, texts) == (True, True)
    assert dtype != "float32" or invariances(model, tokenizer, texts) != (True, True)


@sweep
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", REAL)
def test_real_models_agree_under_every_condition(llm, name, dtype):
    Path("p.txt").write_text("\n".join(PROMPTS.read_text().splitlines()[-3:]))
    report = llm("--model", name, "--dtype", dtype, "--prompts", "p.txt", "--portable", "--max-new-tokens", 12)
    assert (report["tar_raw"], report["logits_identical"]) == (1, 1)
    assert [each["logits_changed"] for each in report["conditions"]] == [0] * 8


@sweep
def test_a_sentence_embedding_is_the_same_alone_and_in_a_padded_batch():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    texts = PROMPTS.read_text().splitlines()

    def embedded(texts):
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        mask = inputs.attention_mask[..., None]
        return torch.nn.functional.normalize((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1))

    for context, agree in ((samebits.portable(), True), (contextlib.nullcontext(), False)):
        with context, torch.no_grad():
            assert (fingerprint(embedded(texts)) == fingerprint(torch.cat([embedded([x]) for x in texts]))) == agree
