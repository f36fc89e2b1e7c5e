"""What counts as a secret, and what must be left alone."""

import ast
import hashlib
import json
import pprint
import random
import reprlib
import shlex
import textwrap
import time
from pathlib import Path
from urllib.parse import quote

import pytest

import samebits
from samebits import masking
from samebits.masking import masked, masked_copy

SECRET = "Zq7vR2mXw9Lk4TbN8cYh3Jd6"
COMMIT, SHA256 = hashlib.sha1(b"").hexdigest(), hashlib.sha256(b"").hexdigest()


@pytest.fixture(autouse=True)
def nothing_learnt(monkeypatch):
    monkeypatch.setattr(masking, "_commands", {})


@pytest.mark.parametrize(
    "name",
    [
        *("hfToken", "HFToken", "apiKey", "APIKey", "wandbApiKey", "dbPassword", "clientSecret", "hftoken", "dbpass"),
        *("password2", "token_1", "api-key-2", "password-confirm", "token-v2", "api_key_openai", "token-github"),
        *("PGPASSWORD", "SECRET_KEY_BASE", "AWS_ACCESS_KEY_ID", "GITHUB_PAT", "db.pw", "key", "api-keys"),
    ],
)
def test_names_of_secrets(name):
    assert masked([f"--{name}", "x", f"--{name}=x", f"{name}=x"]) == [
        f"--{name}",
        "***",
        f"--{name}=***",
        f"{name}=***",
    ]


@pytest.mark.parametrize("tail", [",tail", ";tail", " tail", "'tail", '"tail', "\ntail", "&tail", ")tail", ",a=tail"])
def test_a_password_is_masked_to_its_end(tail):
    password = f"head{tail}"
    words = ["--password", password, f"--password={password}", f"+db.password={password}"]
    assert masked(words) == ["--password", "***", "--password=***", "+db.password=***"]
    script = f"PASSWORD={shlex.quote(password)} train --password {shlex.quote(password)} --lr 1"
    assert masked(["sh", "-c", script])[2] == "PASSWORD=*** train --password *** --lr 1"
    assert masked([json.dumps({"password": password, "lr": 1})]) == ['{"password": ***, "lr": 1}']


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("--db host=h,password=a,b,user=me", "--db host=h,password=***,user=me"),
        ("'Server=h;Pwd=a;b c;Timeout=3'", "'Server=h;Pwd=***;Timeout=3'"),
        ("-c 'run --password=a,b;c --lr 1; next'", "-c 'run --password=*** --lr 1; next'"),
        ("'--resume-args=--hfToken x --resume'", "'--resume-args=--hfToken *** --resume'"),
        ("curl -u me:pw -H 'X-Api-Key: a b'", "curl -u me:*** -H 'X-Api-Key: ***'"),
        ("--opts WANDB.API_KEY abc SOLVER.LR 1", "--opts WANDB.API_KEY *** SOLVER.LR 1"),
        ("--api-keys a b --token c train.csv", "--api-keys *** *** --token *** train.csv"),
        ("--ckpt-key state_dict --obs-key robot0 --initializer_token toy --arch EfficientNetV2Small21k", None),
        (f"{SECRET} --thing={SECRET}", "*** --thing=***"),
        (f"--revision {COMMIT} --sha256={SHA256} model@{COMMIT} runs/{COMMIT}/a {COMMIT}.pt", None),
        ("--max-tokens 9 --max_new_tokens=9 --tokenizer gpt2 --eos-token '</s>' --pad_token_id 0", None),
        ("--sort-key len --monkey a --bypass b --forward-pass c --no-auth d --token-dropout 0.1 --passes 2", None),
        ("--token-file t --credentials key.json --key-variable MY_KEY --out hf_classification --user 1:1", None),
        ("-c 'run --token $HF_TOKEN' -c 'sorted(x, key=len)'", None),
    ],
)
def test_commands(given, kept):
    assert masked(shlex.split(given)) == shlex.split(kept or given)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ('login(api_key="abc")', 'login(api_key="***")'),
        ('password: str = "a b"', 'password: str = "***"'),
        ("os.environ['HF_TOKEN'] = 'abc'", "os.environ['HF_TOKEN'] = '***'"),
        (f"login(token='{SECRET}')", "login(token='***')"),
        ("Namespace(lr=1, dbPassword='a,b')", "Namespace(lr=1, dbPassword='***')"),
        ("['run', '--token', 'abc']", "['run', '--token', '***']"),
        ("db:\n  password: swordfish\n  port: 1", "db:\n  password: ***\n  port: 1"),
        ("with API_TOKEN=a,b, the program failed", "with API_TOKEN=***, the program failed"),
        ("run --hfToken Xy1 '--password=***,it'\"'\"'s' a", "run --hfToken *** '--password=***'\"'\"'***' a"),
        ("cannot reach postgres://me:a@b@host/db", "cannot reach postgres://***@host/db"),
        ("GET https://host/a?page=2&sig=abc&token=a1b2c3d4e5", "GET https://host/a?page=2&sig=***&token=***"),
        ('get(url, auth=("me", "abc"))', 'get(url, auth=("me", "***"))'),
        ("post to https://hooks.slack.com/services/T0/B0/abc", "post to https://hooks.slack.com/services/***"),
        ("Authorization: Basic dXNlcg==", "Authorization: ***"),
        (f"401 for hf_{SECRET}.", "401 for ***."),
    ],
)
def test_text_with_a_secret_that_is_not_known(given, kept):
    assert masked_copy(given) == kept == masked_copy(kept)


@pytest.mark.parametrize(
    "text",
    [
        *(COMMIT, SHA256, f"git/commit was {COMMIT} and is {COMMIT[::-1]}", f"/tmp/{SHA256}/model.safetensors"),
        "/tmp/pytest-of-me/pytest-3/test_token_0/home/9f86d081884c7d65/20260101-120000-x1y2z3_k/run-1",
        *("data/key=a1b2c3d4e5/part-0", "hf_transformers_cache/a", "sk-learn-model-2024.pkl", "ASIAN_faces_dataset"),
        *("encoder.layer.0.attention.self.key.weight", "cls_token", "Qwen2ForSequenceClassification", "secrets.py:12"),
        *("token = next(it)", "sorted(x, key=f)", "max(d, key=d.get)", "token = tokens[0]", "self.key = nn.Linear(2)"),
        *("login(token=args.hf_token)", "Client(api_key=key)", 'API_KEY = os.environ["API_KEY"]', "password: str"),
        *('token = "[CLS]"', 'eos_token="</s>"', 'df.sort(key="val_loss")', "if token == 5:", 'f"password={pw}"'),
        *('self.python_token = "<|python_tag|>"', "atom_to_token: Tensor", '{"Authorization": f"Bearer {token}"}'),
        *("key: value", "Missing key: layer1.0.conv1.weight", "KeyError: 'loss'", "token: 17", "the bearer of news"),
        *("pass --token to log in", "cannot read secret: Permission denied", "--max-tokens 9", "api_key=None"),
        *("https://pytorch.org/docs?highlight=seed", "http://localhost:8000/users/@me", "fix --token '***' --lr 1"),
    ],
)
def test_text_without_a_secret(text):
    assert masked_copy(text) == text


def test_no_sentence_or_line_of_our_own_is_taken_for_a_secret():
    for path in Path(samebits.__file__).parent.rglob("*.py"):
        if path.parent.name != "masking":
            source = path.read_text()
            strings = [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
            assert masked_copy([source.splitlines(), strings]) == [source.splitlines(), strings]


def test_a_masked_command_stays_a_shell_line_within_masked_text():
    parts = [
        "--token",
        "--password=",
        "key=",
        "a",
        "Xy12abcd",
        " ",
        "'",
        '"',
        ",",
        ";",
        "-c",
        "://",
        "u:p@h",
        "?",
        "\\",
    ]
    choose = random.Random(0).choices
    for _ in range(2000):
        words = ["".join(choose(parts, k=size)) for size in choose(range(1, 6), k=3)]
        assert len(shlex.split(masked_copy(f"samebits run {shlex.join(masked(words))}"))) == 5, words


def pieces(secret, size=8):
    return [secret[at : at + size] for at in range(len(secret) - size + 1)]


@pytest.mark.parametrize("secret", [SECRET, "a9'Xk\"2\\z é,;7Qp&r/T4+b", "correct horse battery staple again"])
@pytest.mark.parametrize(
    "echo",
    [
        *(str, repr, ascii, json.dumps, shlex.quote, quote, lambda text: repr(text.encode()), "x{}y".format),
        lambda text: "\n".join(textwrap.wrap(f"it is {text}", 11)),
        lambda text: "\n".join(f"│ {text[at : at + 7]} │" for at in range(0, len(text), 7)),
        lambda text: pprint.pformat(text, width=12),
        lambda text: reprlib.repr(f"{text} and {text}"),
        lambda text: f"({text[:-3]})",
        lambda text: text[3:],
        lambda text: f"{text[:11]}...",
    ],
)
def test_a_known_secret_vanishes_in_any_form(monkeypatch, secret, echo):
    monkeypatch.setenv("SERVICE_PASSWORD", secret)
    shown = masked_copy(f"before {echo(secret)} after")
    assert shown.startswith("before ") and shown.endswith(" after") and "***" in shown
    assert not any(piece in shown for piece in pieces(secret, 5))


@pytest.mark.parametrize(
    "command",
    [
        "--password hunter2",
        "--vary-env API_TOKEN=hunter2",
        "--vary-env=API_TOKEN=hunter2",
        "--resume-args '--resume --hfToken hunter2'",
        "--prepare \"fetch --password 'hunter2' && true\"",
        "--prepare 'DB_PASS=hunter2 fetch'",
        "--db postgres://me:hunter2@host/db",
        "-H 'Authorization: Bearer hunter2'",
    ],
    ids=range(8),  # pytest puts the id into the environment.
)
def test_where_secrets_are_learnt(command):
    assert masked_copy("me, hunter2.") == "me, hunter2."
    masking.learn(shlex.split(command))
    assert masked_copy("me, hunter2.") == "me, ***."
    assert masked_copy({"output": "hunter2"}) == {"output": "***"} and masked(["hunter2"]) == ["***"]


@pytest.mark.parametrize("value", ["1", "0", "true", "none", "1000", "loss", "weight", "diverges", "project", COMMIT])
def test_a_secret_that_is_an_ordinary_word_garbles_nothing(monkeypatch, value):
    monkeypatch.setenv("SOME_KEY", value)
    texts = ["step 1 of 1000: the loss is 0.1, true or none", "fc.weight", "weight", "diverges", "/a/project/b", COMMIT]
    assert masked_copy(texts) == texts
    assert masked_copy(f"with SOME_KEY={value}, it fails") == "with SOME_KEY=***, it fails"


def test_variables_that_only_seem_secret(monkeypatch, tmp_path):
    (file := tmp_path / "service-account-2").touch()
    values = {"PWD": "/gone/a1b2c3d4", "GOOGLE_APPLICATION_CREDENTIALS": str(file), "SSH_AUTH_SOCK": "/tmp/a1b2c3d4"}
    for name, value in (values | {"DB_PASSWORD": "my-training-resnet50-pw"}).items():
        monkeypatch.setenv(name, value)
    texts = [*(f"in {value} now" for value in values.values()), "training resnet50.pt"]
    assert masked_copy(texts) == texts


@pytest.mark.parametrize("unit", ["a", "key=", "-token ", "://", "://a:", "'", "password='", "a1", "hf_", SECRET[:9]])
def test_long_text_takes_no_quadratic_time(monkeypatch, unit):
    monkeypatch.setenv("API_KEY", SECRET)
    text, started = unit * (60_000 // len(unit)), time.process_time()
    masked([text])
    assert time.process_time() - started < 5
