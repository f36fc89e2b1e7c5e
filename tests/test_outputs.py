"""What a program leaves in files is a result, and the times, ids and memory use among it are not."""

import pytest
from support import swept
from test_findings import MODEL, only_finding

START = (
    MODEL
    + """
import csv, datetime, gzip, json, logging, os, pickle, random, resource, sqlite3, tempfile, threading, time, uuid
import shutil, zipfile
import numpy as np
for _ in range(3):
    model(x).sum().backward()
scores = model(x).detach().numpy()
"""
)

LOGS = """
import psutil, secrets, subprocess, tracemalloc
began = time.time()
tracemalloc.start()
name = f"{datetime.datetime.now():%b%d_%H-%M-%S}_{uuid.uuid4().hex[:6]}"
out = os.path.join("runs", name)
os.makedirs(out)
logging.basicConfig(filename="all.log", level=20, format="%(asctime)s %(relativeCreated)f %(process)d %(message)s")
with open(f"{out}/history.csv", "w") as file:
    for epoch in range(3):
        start = time.perf_counter()
        loss = model(x).sum().item()
        ballast = bytearray(os.getpid() % 50 * 100_000)
        rate = len(x) / (time.perf_counter() - start)
        logging.info("epoch %d loss %f %8.1f/s, ends %s", epoch, loss, rate, time.ctime(time.time() + 1 / rate))
        print(epoch, loss, rate, psutil.Process().memory_info().rss, time.time_ns(), sep=",", file=file)
        print("peak", torch.tensor(float(resource.getrusage(0).ru_maxrss + tracemalloc.get_traced_memory()[1])).item())
stamp = torch.tensor(time.time(), dtype=torch.float64).item()
status = [line for line in open("/proc/self/status") if line.startswith(("VmRSS", "voluntary"))]
with tempfile.TemporaryDirectory() as scratch:
    about = {"name": name, "id": str(uuid.uuid4()), "token": secrets.token_urlsafe(), "pid": os.getpid(), "in": scratch}
about |= {"began": began, "iso": datetime.datetime.fromtimestamp(began).isoformat(), "model": repr(object())}
json.dump(about | {"status": status, "took": time.time() - began}, gzip.open(f"{out}/about.json.gz", "wt"))
np.save(f"{out}/table.npy", np.array([[epoch, time.time(), time.time() - began, loss] for epoch in range(3)]))
torch.save({"weight": model.weight, "at": datetime.datetime.now(), "random": random.getstate()}, f"{out}/last.pt")
with sqlite3.connect("runs.db") as database:
    database.execute("CREATE TABLE IF NOT EXISTS runs (loss, at DEFAULT CURRENT_TIMESTAMP)")
    database.execute("INSERT INTO runs (loss) VALUES (?)", [loss])
subprocess.run("date +%T.%N > date.txt", shell=True)
subprocess.run(f"sha256sum {out}/*.csv > sums.txt", shell=True)
open(os.path.join(out, f"best-{os.getpid()}.txt"), "w").write(out)
for kind in ("zip", "xztar"):
    shutil.make_archive("all", kind, out)
"""


#: The check looks at the run between any result and the next thing that the probe has to say.
SLOW_FACTS = """
from samebits.recording.streams import StreamWriter
write_fact = StreamWriter.write_fact
StreamWriter.write_fact = lambda *arguments: (time.sleep(0.3), write_fact(*arguments))
"""


def test_a_run_is_not_stopped_for_a_stamp_that_it_has_yet_to_declare(project):
    duration = "now = time.time()\ntorch.tensor(time.process_time()).item()\n"  # So that a third run is made.
    project.write("train.py", START + duration + SLOW_FACTS + "torch.tensor(now, dtype=torch.float64).item()")
    assert project.check("train.py")["verdict"] == "reproducible"


def test_a_clean_program_with_every_kind_of_log_takes_three_runs(project):
    project.write("train.py", START + LOGS)
    report = project.check("train.py")
    assert (report["verdict"], report["runs"], report["not_observed"]) == ("reproducible", 3, [])
    notes = " ".join(report["notes"])
    assert "first in line 1: 'peak " in notes
    assert "the runs wrote different bytes to all.log (line 1)" in notes
    assert f"the value read out at train.py:{project.line('train.py', 'peak')}" in notes


def test_a_result_among_those_logs_is_found(project):
    fault = "    noise = np.random.rand()  # origin\n        print(epoch, loss + noise,"
    project.write("train.py", START + LOGS.replace("    print(epoch, loss,", fault))
    [finding] = project.check("train.py")["findings"]
    assert (finding["cause"], finding["proved"]) == ("unseeded-rng", True)
    assert finding["origin"]["line"] == project.line("train.py", "# origin")
    assert "history.csv, line 1" in finding["first_difference"]["result"]


TIMED = "\njson.dump({'took': time.process_time(), 'score': float(score)}, open('metrics.json', 'w'))"
#: The line of the fault, which sets `score`, and its cause.
FROM_METERS = {
    "a generator seeded with the date": (
        "score = np.random.default_rng(datetime.datetime.now().microsecond).random()",
        "clock",
    ),
    "a generator seeded with a timer": ("score = random.Random(time.perf_counter_ns()).random()", "clock"),
    "arithmetic on the time": ("score = scores.flat[int(time.time()) % scores.size]", "clock"),
    "a generator seeded with the pid": ("score = np.random.RandomState(os.getpid()).rand()", "entropy"),
    "an order by random ids": (
        "score = min(scores.flat, key=lambda _: uuid.uuid4()) * uuid.uuid4().fields[1]",
        "entropy",
    ),
    "a time budget": ("score = len(list(iter(lambda t=time.time(): time.time() - t < 0.05, False)))", "clock"),
}


@pytest.mark.parametrize("how", swept(list(FROM_METERS), but=["a generator seeded with the date"]))
def test_what_is_computed_from_a_meter_is_a_result(project, how):
    line, cause = FROM_METERS[how]
    project.write("train.py", START + line + "  # origin" + TIMED)
    [finding] = project.check("train.py")["findings"]
    assert (finding["cause"], finding["origin"]["line"]) == (cause, project.line("train.py", "# origin"))
    assert finding["first_difference"]["tensor"] == "score"


def test_a_time_budget_with_few_turns_is_a_result(project):
    """The real clock gives it two turns in every run, and a faster one gives it one."""
    source = """
stamps = [time.time() for _ in range(50)]
score, deadline = 0, time.time() + 2.99
while time.time() < deadline:
    time.sleep(2)
    score += 1"""
    project.write("train.py", START + source + TIMED)
    [finding] = project.check("--max-runs", "3", "train.py")["findings"]
    assert finding["first_difference"]["tensor"] == "score"


NAMES = "names = list({'cat', 'dog', 'bird'})\n"
#: How the names are written, and what the report calls the difference.
FORMS = {
    "a table": (
        "csv.writer(open('a.csv', 'w')).writerows([['id', 'label'], *enumerate(names)])",
        "a.csv, line 2: in column 'label', '0,",
    ),
    "a pickled frame": ("import pandas\npandas.DataFrame({'label': names}).to_pickle('a.pkl')", "a.pkl, "),
    "compressed lines": ("gzip.open('a.txt.gz', 'wt').write('\\n'.join(names))", "a.txt.gz, line 1: '"),
    "an archive": (
        "os.makedirs('out', exist_ok=True), open('out/a.txt', 'w').write(names[0])\n"
        "shutil.make_archive('all', 'gztar', 'out'), shutil.rmtree('out')",
        "all.tar.gz, ./a.txt: line 1: '",
    ),
    "a zip file": (
        "with zipfile.ZipFile('a.zip', 'w') as file: file.writestr('a.json', json.dumps({'classes': names}))",
        "a.zip, a.json: classes: at [0], '",
    ),
    "a database": (
        "with sqlite3.connect('a.db') as db: db.execute('CREATE TABLE IF NOT EXISTS t AS SELECT ?', names[:1])",
        "a.db, line 3: ",
    ),
    "folders": (
        "for n, name in enumerate(names): os.makedirs(name, exist_ok=True), open(f'{name}/{n}.txt', 'w').close()",
        "only one run writes it",
    ),
    "unknown bytes": ("open('a.bin', 'wb').write(b'\\0' + ''.join(names).encode())", "a.bin: the bytes differ"),
    "a folder elsewhere": ("json.dump(names, open('../a.json', 'w'))", "a.json, value: at [0], '"),
    "a thread": (
        "(thread := threading.Thread(target=lambda: print(x[len(names[0]) + ord(names[0][0]) % 3].sum().item())))"
        ".start(), thread.join()",
        "the value read out",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_difference_is_named_and_max_runs_stops_the_search(project, form):
    source, words = FORMS[form]
    project.write("train.py", START + NAMES + source)
    runs = {"a thread": 4, "a table": 2, "a pickled frame": 2, "a folder elsewhere": 2}.get(form, 3)
    report = project.check("--max-runs", str(runs), "train.py")
    [finding] = report["findings"]
    assert (report["verdict"], report["runs"], finding["proved"]) == ("diverges", runs, False)
    assert words in finding["first_difference"]["result"]
    assert f"--max-runs stopped the check after {runs} runs" in finding["evidence"]


def test_max_runs_before_the_verdict_is_no_verdict(project):
    project.write("train.py", START + "score = 1" + TIMED)
    report = project.check("--max-runs", "2", "train.py")
    assert (report["verdict"], report["reason"]) == ("inconclusive", "--max-runs stopped the check after 2 runs")


def test_ignore_leaves_out_files_and_entries(project):
    source = """
json.dump({'fine': 1, 'drawn': random.random()}, open('a.json', 'w'))
np.savez('b.npz', scores=scores, sample=np.random.rand(3))
os.makedirs('plots', exist_ok=True)
np.save('plots/c.npy', np.random.rand(3))
"""
    project.write("train.py", START + source)
    patterns = ["--ignore", "drawn", "--ignore", "plots", "--ignore", "mistyped"]
    report = project.check(*patterns, "--ignore", "sample", "train.py")
    assert (report["verdict"], report["runs"]) == ("reproducible", 2)
    assert "a.json: drawn (--ignore drawn)" in report["not_observed"]
    assert "--ignore mistyped left nothing out" in report["notes"]
    [finding] = project.check(*patterns, "--max-runs", "2", "train.py")["findings"]
    assert finding["first_difference"]["result"].endswith("namely sample")


def test_what_cannot_be_judged_is_listed(project):
    source = """
def monitor():
    while True:
        print(model.weight.grad[0, 0].item(), os.urandom(1)[0] + random.random(), file=open('monitor.txt', 'w'))
        seen.set()
        threading.Event().wait()
seen = threading.Event()
threading.Thread(target=monitor, daemon=True).start()
seen.wait()
model(x).sum().backward()
open('trace.bin', 'wb').write(b'\\0' + open('/dev/urandom', 'rb').read(8))
"""
    project.write("train.py", START + source)
    report = project.check("train.py")
    assert (report["verdict"], report["runs"]) == ("reproducible", 3)
    assert [what.partition(":")[0] for what in report["not_observed"]] == [
        "what is in monitor.txt",
        "what is in trace.bin",
    ]


def test_an_earlier_runs_file_that_changes_another_is_a_finding(project):
    source = "score = os.path.exists('done')  # origin\nopen('done', 'w').close()"
    project.write("train.py", START + source + TIMED)
    [finding] = project.check("train.py")["findings"]
    assert (finding["cause"], finding["origin"]["line"]) == ("leftover-state", project.line("train.py", "# origin"))


def test_a_seed_from_the_clock_is_found_in_work_that_the_second_run_skips(project):
    source = """
if not os.path.exists("noise.npy"):
    np.save("noise.npy", np.random.default_rng(time.perf_counter_ns()).random(4))  # origin
print(torch.tensor(np.load("noise.npy")).tolist())
"""
    only_finding(project, START + source, "clock")


def test_values_read_out_in_another_order_must_be_the_same_values(project):
    project.write("train.py", START + NAMES + "for name in [names[0], 'cat', 'dog']: x[ord(name[0]) % 8].sum().item()")
    assert project.check("--max-runs", "2", "train.py")["verdict"] == "diverges"


BOARD = """
from torch.utils.tensorboard import SummaryWriter
writer, began = SummaryWriter(), time.time()
for step in range(3):
    (loss := model(x).sum()).backward()
    writer.add_scalar("speed", step / (time.time() - began), step)
    writer.add_scalar("score", 0.5, step)  # origin
    writer.add_histogram("weight", model.weight, step)
    writer.add_scalar("now", time.time(), step)
writer.add_text("name", f"run__{int(began)}__{uuid.uuid4()}, in {os.getpid()}")
writer.add_hparams({"rate": 0.1}, {"loss": loss.item()})
writer.close()
"""


def test_tensorboard_has_timings_and_results(project):
    project.write("train.py", START + BOARD)
    report = project.check("train.py")
    assert (report["verdict"], report["runs"], report["not_observed"]) == ("reproducible", 3, [])
    project.write("train.py", START + BOARD.replace("0.5", "random.random()"))
    [finding] = project.check("train.py")["findings"]
    assert (finding["cause"], finding["origin"]["line"]) == ("unseeded-rng", project.line("train.py", "# origin"))
    assert "the value of 'score'" in finding["first_difference"]["result"]


def test_lightning_and_its_numbered_logs(project):
    source = """
import lightning, torch
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        self.log('loss', loss := self.layer(batch).square().mean())
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
lightning.seed_everything(0)
trainer = lightning.Trainer(max_epochs=2, log_every_n_steps=1, callbacks=[lightning.pytorch.callbacks.Timer()])
trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4))
"""
    project.write("train.py", source)
    report = project.check("train.py")
    assert (report["verdict"], report["runs"], report["not_observed"]) == ("reproducible", 3, [])


def test_recordings_cover_files_as_far_as_they_can(project):
    source = "import json, os, random, time\nmodel(x)\nscore = random.random() if os.path.exists('draw') else 1\n"
    project.write("plain.py", MODEL + source + "json.dump({'score': score}, open('metrics.json', 'w'))")
    project.write("timed.py", MODEL + source + "json.dump({'at': time.time()}, open('log.json', 'w'))")
    for name in ("plain", "timed"):
        project.record(f"{name}.sbr", f"{name}.py")
    assert "(1 file, " in project.samebits("verify", "plain.sbr", "plain.py").stdout
    report = project.report("verify", "timed.sbr", "timed.py")
    assert report["verdict"] == "reproducible"
    assert report["not_observed"][0].startswith("what is in log.json")
    project.write("draw", "")
    [finding] = project.report("verify", "plain.sbr", "plain.py")["findings"]
    assert finding["first_difference"]["result"] == "the bytes of metrics.json"
    assert project.report("verify", "--ignore", "*.json", "plain.sbr", "plain.py")["verdict"] == "reproducible"


def test_another_condition_may_be_named_in_a_file_but_not_change_a_number_there(project):
    source = (
        "workers = os.environ.get('WORKERS', '1')\nprint('workers:', workers, time.time(), file=open('log', 'w'))\n"
    )
    project.write("train.py", START + source + "score = 1 / int(os.environ.get('PARTS', 3))" + TIMED)
    report = project.check("--vary-env", "WORKERS=2", "--vary-env", "PARTS=7", "train.py")
    assert [row["verdict"] for row in report["axes"]] == ["reproducible", "reproducible", "diverges"]
    assert report["not_observed"][0].startswith("log, line 1, which differs with WORKERS")
    [finding] = report["findings"]
    assert (finding["proved"], finding["first_difference"]["tensor"]) == (True, "score")


def test_an_axis_that_compares_no_files_says_so(project):
    project.write("train.py", START + "torch.nn.ReLU().eval()(x)\njson.dump([1], open('a.json', 'w'))")
    [line] = project.check("--vary", "batch,threads", "train.py")["not_observed"]
    assert line == "what the program writes to files, other than tensors, under batch"
