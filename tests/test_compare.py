"""`samebits compare`, from end to end. test_equivalent.py has the ops."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import swept

ROOT = Path(__file__).parents[1]
PAIRS = {case["family"]: case for case in json.loads((ROOT / "tests/pairs/expected.json").read_text())}
TORCHRUN = "torchrun --standalone --nproc-per-node 2"


def compare(project, *arguments):
    return project.report("compare", *arguments)


def said(report):
    return " ".join(report["notes"] + report["not_observed"])


@pytest.mark.parametrize(
    "family", swept(PAIRS, but=["grouped_attention", "document_perplexity", "click_prediction", "policy_update"])
)
def test_a_pair_and_its_fix(project, family):
    case = PAIRS[family]
    shutil.copytree(ROOT / "tests/pairs" / family, project.folder, dirs_exist_ok=True)
    [finding] = compare(project, "reference.py", "rewrite.py")["findings"]
    assert (finding["cause"], finding["origin"]["file"]) == (case["kind"], "rewrite.py")
    assert finding["origin"]["line"] in case["lines"] and finding["counterpart"]["file"] == "reference.py"
    project.write("fixed.py", (project.folder / "rewrite.py").read_text().replace(*case["fix"]))
    report = compare(project, "reference.py", "fixed.py")
    assert (report["verdict"], report["not_observed"]) == ("rounding", [])
    assert "the first program's error is up to" in said(report)


def test_the_finding_in_the_readme(project):
    (project.folder / "examples").mkdir()
    shutil.copy(ROOT / "examples/attention.py", project.folder / "examples")
    done = project.samebits("compare", "examples/attention.py", "examples/attention.py --attention manual")
    shown = (ROOT / "README.md").read_text().partition("diverges: the two programs")[2].partition("```")[0]
    assert done.returncode == 1 and shown and " ".join(shown.split()) in " ".join(done.stdout.split())


TRAIN = """
    import os, sys
    import torch
    from torch import nn

    torch.manual_seed(0)
    options = {*sys.argv[1:], os.environ.get("OPTION")}
    steps = int(os.environ.get("STEPS", 3)) - ("shorter" in options)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    model[0].requires_grad_("half-frozen" not in options)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    data = torch.Generator().manual_seed(1 + ("other-data" in options))
    for step in range(steps):
        x = torch.randn(12, 8, generator=data)  # the data
        y, total, pieces = x[:, :4].argmax(1), 0.0, 3 if "pieces" in options else 1
        for rows, labels in zip(x.chunk(pieces), y.chunk(pieces)):
            loss = nn.functional.cross_entropy(model(rows), labels) / pieces
            loss.backward()
            total += loss.item()
        if "logs" in options:
            print("norm", model[0].weight.grad.norm().item())
        if "late" in options and step == steps - 3:
            optimizer.param_groups[0]["lr"] *= 0.99
        if "slightly" in options and step == steps - 3:
            model[0].weight.grad *= 1.0002  # the gradient
        if "frozen" not in options:
            optimizer.step()  # the update
        optimizer.zero_grad()
        print(step, total)
    with open("log.txt", "w") as file:
        file.write(f"option {os.environ.get('OPTION')}")
    if "crash" in options:
        sys.exit("it broke")
"""


@pytest.fixture
def training(project):
    project.write("train.py", TRAIN)
    return project


def test_equal_bits_are_identical_and_the_files_are_restored(training):
    training.write("log.txt", "mine")
    before = training.snapshot()
    report = compare(training, "-m train", f"OPTION=none {sys.executable} train.py")
    assert (report["verdict"], report["runs"]) == ("identical", 4)
    assert training.snapshot() == before
    assert "a file that both programs write does not: log.txt" in said(report)


def test_the_python_of_an_environment_without_samebits(training, tmp_path):
    training.python("-m", "venv", "--without-pip", tmp_path / "env")
    [packages] = (tmp_path / "env/lib").glob("*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # The .pth files in there are not read.
    python = tmp_path / "env/bin/python"
    assert subprocess.run([python, "-c", "import samebits"], capture_output=True, env={}).returncode
    assert compare(training, f"{python} train.py", "train.py pieces")["verdict"] == "rounding"


def test_micro_batches_summed_in_python_are_rounding_and_a_further_log_is_listed(training):
    report = compare(training, "train.py", "OPTION=logs train.py pieces")
    line = training.line("train.py", '"norm"')
    assert report["verdict"] == "rounding"
    assert report["not_observed"] == [f"the value read out at train.py:{line}: only the second program has that"]


def test_other_data(training):
    [finding] = compare(training, "train.py", "train.py other-data")["findings"]
    assert (finding["cause"], finding["origin"]["line"]) == ("different-input", training.line("train.py", "# the data"))


def test_a_program_that_does_less_does_not_pass(training):
    assert compare(training, "train.py", "train.py frozen")["verdict"] == "diverges"
    [finding] = compare(training, "train.py", "train.py half-frozen")["findings"]
    assert "leaves weights as they are" in finding["explanation"]
    assert finding["origin"]["line"] == training.line("train.py", "# the update")
    report = compare(training, "train.py", "train.py shorter")
    assert report["verdict"] == "inconclusive" and "--steps 2 compares the steps that both take" in report["reason"]
    report = compare(training, "--steps", "2", "train.py", "train.py shorter pieces")
    assert report["verdict"] == "rounding" and "everything after the first 2 steps (--steps)" in report["not_observed"]


@pytest.mark.parametrize(
    ("fault", "marker"), [pytest.param("late", "# the update", marks=pytest.mark.sweep), ("slightly", "# the gradient")]
)
def test_a_fault_beyond_the_first_stretch_is_located_by_a_closer_look(training, fault, marker):
    training.environment["STEPS"] = "150"
    report = compare(training, "train.py", f"train.py pieces {fault}")
    [finding] = report["findings"]
    first = finding["first_difference"]
    assert (first["step"], first["phase"], first["line"]) == (147, "optimizer", training.line("train.py", marker))
    assert report["runs"] == 4


def test_a_model_that_returns_its_loss_in_micro_batches_and_its_saved_buffers(project):
    project.write(
        "train.py",
        """
        import sys, torch
        from torch import nn

        class Model(nn.Sequential):
            def forward(self, x):
                return super().forward(x).square().mean()

        torch.manual_seed(0)
        model, norm = Model(nn.Linear(8, 4)), nn.BatchNorm1d(8, momentum=0.2 if "momentum" in sys.argv else 0.1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(2):
            pieces = norm(torch.randn(12, 8)).detach().split(5 if sys.argv[1:] else 12)
            for rows in pieces:
                (model(rows) * len(rows) / 12).backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.save(norm.state_dict(), "norm.pt")
        """,
    )
    assert compare(project, "train.py", "train.py pieces")["verdict"] == "rounding"
    [finding] = compare(project, "train.py", "train.py momentum")["findings"]
    assert "the saved tensor 'running_mean'" in finding["first_difference"]["result"]


def test_a_loss_is_compared_though_its_line_reads_a_count_too_and_the_lists_printed_differ_in_length(project):
    start = "import torch; torch.manual_seed(0); x = torch.randn(40)\n"
    project.write("a.py", start + "print('kept', [1], int((x > 0).sum()), 'loss', x.exp().mean().item())")
    project.write("b.py", start + "print('kept', [1, 2], 20, 'loss', (x * 2).exp().mean().item())")
    [finding] = compare(project, "a.py", "b.py")["findings"]
    assert (finding["cause"], finding["origin"]["line"]) == ("different-function", 2)


def test_numpy_is_listed_beside_identical(project):
    project.write("score.py", "import torch\nprint(torch.linspace(0, 1, 9).exp().numpy().mean())")
    report = compare(project, "score.py", "score.py")
    assert report["verdict"] == "identical" and "computes in NumPy from the tensor at score.py:2" in said(report)


def test_a_total_that_its_parts_stop_adding_up_to_is_found(project):
    project.write(
        "score.py",
        """
        import sys, torch
        torch.manual_seed(0)
        weights = torch.randn(8)
        for size in (12, 12, 11):
            scores = (torch.randn(size, 8) @ weights).square()
            pieces = scores.split(4) if sys.argv[1:] else [scores]
            means = [piece.mean().item() for piece in pieces]
            print(sum(means) / len(means))
        """,
    )
    [finding] = compare(project, "score.py", "score.py pieces")["findings"]
    assert finding["origin"]["line"] == project.line("score.py", "piece.mean()")


def test_training_that_magnifies_the_rounding_of_float64_raises_no_alarm(project):
    project.write(
        "chaos.py",
        """
        import sys, torch
        torch.manual_seed(0)
        weights = torch.randn(40, requires_grad=True)
        optimizer = torch.optim.SGD([weights], lr=1.0)
        for step in range(120):
            waves = weights.mul(2).cos() if sys.argv[1:] else 1 - 2 * weights.sin().square()
            optimizer.zero_grad()
            waves.sum().backward()
            optimizer.step()
        print(weights.tolist())
        """,
    )
    report = compare(project, "chaos.py", "chaos.py other")
    assert report["verdict"] == "rounding" and "training has magnified even the rounding of float64" in said(report)


def test_bad_targets(training):
    for target, words in [
        ("nothing.py", "there is no file nothing.py"),
        ("train.py 'open", "No closing quotation"),
        ("A=1", "name the program"),
        ("train.py && python train.py", "sh -c"),
        ("--lr", "inside its quotes"),
    ]:
        done = training.samebits("compare", "train.py", target)
        assert done.returncode == 2 and words in done.stderr
    report = compare(training, "train.py crash", "train.py")
    assert report["reason"] == "the first program failed with exit status 1" and "it broke" in report["output"]


def test_a_flipped_choice_is_rounding_and_is_shown_with_its_margin(project):
    project.write(
        "pick.py",
        """
        import sys, torch
        x = torch.tensor([[1.0, 2.0**-24, 2.0**-24], [1.0, 2.0**-24 * 1.5, 0.0]])
        a, b, c = x.T if sys.argv[1:] else x.flip(1).T
        print((a + b + c).argmax().item())
        """,
    )
    assert project.python("pick.py").stdout != project.python("pick.py", "forwards").stdout
    report = compare(project, "pick.py", "pick.py forwards")
    assert report["verdict"] == "rounding"
    assert (
        "flips 1 of the choices of aten.argmax at pick.py:4 in the second program, at a margin of up to 3.0e-08"
        in said(report)
    )


RANKS = """
    import os, sys
    import torch
    import torch.distributed as dist
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    if world > 1:
        dist.init_process_group("gloo")
        if "by-hand" not in sys.argv:
            model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(3):
        x, y = torch.randn(8, 16), torch.randint(4, (8,))
        loss = nn.functional.cross_entropy(model(x[rank::world]), y[rank::world])
        optimizer.zero_grad()
        loss.backward()
        for each in model.parameters() if "by-hand" in sys.argv else []:
            dist.all_reduce(each.grad)
        optimizer.step()
        if rank == 0:
            print(step, loss.item())
    if world > 1:
        dist.destroy_process_group()
"""


def test_one_process_against_two_ranks(project):
    project.write("train.py", RANKS)
    assert compare(project, "train.py", f"{TORCHRUN} train.py")["verdict"] == "rounding"
    [finding] = compare(project, "train.py", f"-- {TORCHRUN} train.py by-hand")["findings"]
    assert finding["origin"]["line"] == project.line("train.py", "all_reduce")
    assert finding["first_difference"]["detail"] == "its output is 2 times the first program's"


LLAMA = """
    import sys
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    options = sys.argv[1:]
    torch.manual_seed(0)
    sizes = {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    attention = "sdpa" if "sdpa" in options else "eager"
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, attn_implementation=attention)
    model = LlamaForCausalLM(config)
    if "fault" in options:
        model.model.layers[1].self_attn.scaling *= 1.05
    ids = torch.randint(3, 200, (2, 9))
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    if "generate" in options:
        settings = {"max_new_tokens": 5, "do_sample": False, "use_cache": "cache" in options, "pad_token_id": 0}
        print(model.eval().generate(ids, attention_mask=mask, **settings).tolist())
    else:
        call = torch.compile(model) if "inductor" in options else model
        labels = ids.masked_fill(mask.cumsum(1) < 2, -100)
        loss = call(ids, attention_mask=mask, labels=labels, use_cache=False).loss
        loss.backward()
        torch.optim.AdamW(model.parameters()).step()
        print(loss.item())
"""


@pytest.mark.parametrize("change", swept(["sdpa", "generate cache", "inductor"], but=["generate cache"]))
def test_transformers(project, change):
    project.write("lm.py", LLAMA)
    reference = "lm.py generate" if "generate" in change else "lm.py"
    report = compare(project, reference, f"lm.py {change}")
    assert (report["verdict"], report["not_observed"]) == ("rounding", [])
    [finding] = compare(project, reference, f"lm.py {change} fault")["findings"]
    assert finding["first_difference"]["module"] == "model.layers.1.self_attn"
    assert (
        "is 1.05 times the first program's; the op is called from transformers/"
        in finding["first_difference"]["detail"]
    )


def test_a_mean_that_python_makes_of_partial_sums_is_accounted_for(project):
    source = """
        import sys, torch
        torch.manual_seed(0)
        logits, labels = torch.randn(11, 8), torch.randint(8, (11,))
        if sys.argv[1:]:
            pieces = zip(logits.split(4), labels.split(4))
            sums = [torch.nn.functional.cross_entropy(*piece, reduction="sum").item() for piece in pieces]
            loss = sum(sums) / 11
        else:
            loss = torch.nn.functional.cross_entropy(logits, labels).item()
        """
    project.write("score.py", source)
    report = compare(project, "score.py", "score.py pieces")
    assert (report["verdict"], report["not_observed"]) == ("rounding", [])


AVERAGING = """
    import sys
    import torch

    torch.manual_seed(0)
    weight, x = torch.randn(16, 16, requires_grad=True), torch.randn(32, 16)
    average = weight.detach().to(getattr(torch, sys.argv[2]), copy=True)

    def loss(weight):
        return (x.bfloat16() @ weight.bfloat16()).float().square().mean()

    for step in range(4):
        loss(weight).backward()
        with torch.no_grad():
            weight -= weight.grad
            weight.grad = None
            if sys.argv[1] == "lerp":
                average.lerp_(weight.to(average.dtype), 0.01)  # lerp
            else:
                average.mul_(0.99).add_(weight, alpha=0.01)  # add
    print(loss(average).item())
"""


@pytest.mark.parametrize("form", swept(["add", "lerp"], but=["add"]))
def test_a_state_kept_in_16_bits_has_lost_precision_though_no_result_shows_it_yet(project, form):
    project.write("train.py", AVERAGING)
    [finding] = compare(project, "train.py add float32", f"train.py {form} bfloat16")["findings"]
    assert (finding["cause"], finding["origin"]["line"]) == ("lost-precision", project.line("train.py", f"# {form}"))
    assert compare(project, "train.py add float32", "train.py lerp float32")["verdict"] == "rounding"


CLIPPING = """
    import sys
    import torch

    torch.manual_seed(0)
    form, x = sys.argv[1], torch.randn(32, 16)
    weights = [torch.randn(16, 16, requires_grad=True) for _ in range(3)]
    (((x @ weights[0]).tanh() / 100 + x @ weights[1]).tanh() @ weights[2]).square().mean().backward()
    if form == "stock":
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        torch.optim.SGD(weights, lr=0.1).step()
    else:
        sizes = torch.stack([each.grad.norm() for each in weights])
        brakes = (1 / (sizes + 1e-6)).clamp(max=1)  # brakes
        for each, brake in zip(weights, brakes):
            velocity = torch.zeros(16, 16).addcmul_(each.grad, brake)
            each.data.sub_(velocity, alpha=0.1)
    print(sum(each.sum().item() for each in weights))
"""


def test_clipping_each_gradient_by_itself_is_named_though_one_is_left_as_it_was(project):
    project.write("train.py", CLIPPING)
    [finding] = compare(project, "train.py stock", "train.py each")["findings"]
    assert finding["origin"]["line"] == project.line("train.py", "# brakes")


REPORTING = """
    import math
    import sys
    import torch

    torch.manual_seed(0)
    form, x, total = sys.argv[1], torch.randn(24, 16), 0
    scores = (x @ x.T / 16).tanh()
    error, hits = scores.square().mean(), scores.argmin(1) < 10
    if form.startswith("log"):
        print("psnr", -10 * (error.log10().item() if form == "log_torch" else getattr(math, form)(error.item())))
    elif form == "whole":
        print(f"accuracy {hits.float().mean().item() * 100:.2f}")
    elif form == "batches":
        print(f"accuracy {sum(each.float().mean().mul(100).item() for each in hits.chunk(3)) / 3:.2f}")
    for rows in scores.chunk(3) if form in ("reset", "stale") else ():
        total = total if form == "stale" else 0
        for row in rows:
            total = total + row.square().sum()
        print("loss", (total / 8).item())
"""


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        ("log_torch", "log10", "rounding"),
        ("log_torch", "log", "diverges"),
        ("whole", "batches", "rounding"),
        ("reset", "stale", "diverges"),
    ],
)
def test_numbers_that_are_reported_in_another_way_are_judged_by_what_both_print(project, first, second, verdict):
    project.write("score.py", REPORTING)
    assert compare(project, f"score.py {first}", f"score.py {second}")["verdict"] == verdict


GAINS = """
    import sys
    import torch

    torch.manual_seed(0)
    start, decay, x = float(sys.argv[1]), float(sys.argv[2]), torch.randn(32, 16)
    weight, gain = torch.randn(16, 16, requires_grad=True), torch.full((16,), start, requires_grad=True)
    loss = ((x * (gain + (1 - start))) @ weight).tanh().square().mean()
    loss.backward()
    torch.optim.AdamW([weight, gain], weight_decay=decay).step()
    print(loss.item())
"""


def test_a_gain_that_is_stored_less_one_is_the_same_unless_it_decays(project):
    project.write("train.py", GAINS)
    assert compare(project, "train.py 1 0", "train.py 0 0")["verdict"] == "rounding"
    assert compare(project, "train.py 1 0.01", "train.py 0 0.01")["verdict"] == "diverges"
