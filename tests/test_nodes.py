"""Jobs of two torchrun agents on loopback, which share nothing but the project's folder."""

import json

import pytest
from support import Project, free_ports

TRAINING = """
    import os, random
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank() + int(open("seed.txt").read()))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        scale = random.random() if "FAULT" in os.environ and dist.get_rank() and step else 1  # origin
        model(torch.randn(8, 4) * scale).square().mean().backward()
        optimizer.step()
    torch.save(model.state_dict(), f"model-{dist.get_rank()}.pt")
    dist.destroy_process_group()
"""
#: The agents swap their ranks from run to run, as a rendezvous may make them.
BOTH_NODES = """
    read first < "$1"
    echo $((1 - first)) > "$1"
    for node in $first $((1 - first)); do
        torchrun --nnodes 2 --node-rank $node --master-addr 127.0.0.1 --master-port $2 train.py &
    done
    wait
"""


@pytest.fixture
def job(project):
    project.write("train.py", TRAINING)
    project.write("seed.txt", "0")
    project.environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    # The first agent may take its store away while the second still waits at the exit barrier. That one then logs a
    # traceback and ends well (`_exit_barrier` in torch/distributed/elastic/agent/server/api.py).
    project.environment["LOGLEVEL"] = "CRITICAL"
    return project


@pytest.fixture
def both_nodes(job, pipe_with):
    job.write("both.sh", BOTH_NODES)
    return ["--", "sh", "both.sh", pipe_with("turns", b"0\n"), str(free_ports(1)[0])]


def on_each_node(job, words, then=(), **env):
    """What samebits prints on two hosts, for the words that `words` gives each. `then` is the second's project."""
    port, started = str(free_ports(1)[0]), []
    for node in "01":
        (own := job.home / node).mkdir(parents=True, exist_ok=True)
        agent = ["torchrun", "--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        folders = {"SAMEBITS_HOME": str(own), "TMPDIR": str(own)}
        started.append(job.start(*words(node), "--", *agent, "train.py", env=env | folders))
        job = then or job
    return [process.communicate(timeout=600)[0] for process in started]


def test_one_script_that_starts_both(job, both_nodes):
    before = job.snapshot()
    report = job.check(*both_nodes)
    assert report["verdict"] == "reproducible" and "other nodes" not in str(report)
    assert job.snapshot() == before
    assert "side by side" not in job.record("a.sbr", "--pinned", *both_nodes).stderr
    assert job.report("verify", "a.sbr", *both_nodes)["verdict"] == "reproducible"


@pytest.mark.sweep
def test_a_fault_on_the_second_node_is_found(job, both_nodes):
    [finding] = job.check(*both_nodes, env={"FAULT": "1"})["findings"]
    assert (finding["cause"], finding["origin"]["line"]) == ("unseeded-rng", job.line("train.py", "# origin"))
    assert finding["proved"] and finding["first_difference"]["rank"] == 1


def test_the_recordings_of_the_hosts_are_one_run(job):
    on_each_node(job, lambda node: ["record", "-o", f"a-{node}.sbr"])
    on_each_node(job, lambda node: ["record", "-o", f"b-{'yx'[int(node)]}.sbr"], FAULT="1")
    job.record("alone.sbr", "--", "torchrun", "--standalone", "--nproc-per-node=2", "train.py")

    same = job.report("diff", "alone.sbr", "a-*.sbr")
    assert same["verdict"] == "reproducible"
    assert not any("neither run" in what for what in same["not_observed"])
    assert any("rank 1, of which" in what for what in job.report("diff", "a-0.sbr", "a-0.sbr")["not_observed"])

    differing = job.report("diff", "a-*.sbr", "b-*.sbr")
    first = differing["findings"][0]["first_difference"]
    assert (differing["verdict"], first["step"], first["rank"]) == ("diverges", 1, 1)
    assert job.report("diff", "--steps", "1", "a-*.sbr", "b-*.sbr")["verdict"] == "reproducible"
    assert differing["next_commands"][-1] == "samebits diff 'ops-a-*.sbr' 'ops-b-*.sbr'"
    for sides in (["a-*.sbr", "a-0.sbr"], ["a-0.sbr", "a-*.sbr"]):
        assert job.report("diff", *sides)["reason"].startswith("a-0.sbr has nothing of rank 1")
    assert "in quotes" in job.samebits("diff", "a-0.sbr", "a-1.sbr", "alone.sbr").stderr
    mixed = job.samebits("diff", "?-*.sbr", "alone.sbr")
    assert mixed.returncode == 2 and "is not one run" in mixed.stdout

    before = job.snapshot()
    for printed in on_each_node(job, lambda node: ["verify", "--json", f"a-{node}.sbr"]):
        assert json.loads(printed)["verdict"] == "reproducible"
    assert job.snapshot() == before


@pytest.mark.sweep
def test_a_check_of_one_node_says_that_it_misses_the_others(job):
    for report in map(json.loads, on_each_node(job, lambda node: ["check", "--json"])):
        assert (report["verdict"], report["runs"]) == ("reproducible", 2)
        assert any("the ranks on other nodes" in what for what in report["not_observed"])
    for report in map(json.loads, on_each_node(job, lambda node: ["check", "--json", "--timeout=60"], FAULT="1")):
        assert "--max-runs" not in str(report) and not any(each["proved"] for each in report["findings"])


def checks_of_each_rank(job, pipe_with, source):
    """Each run has a port of its own, so that no rank meets the store of the run before."""
    take_port = "    os.environ['MASTER_PORT'] = os.read(os.open(os.environ['PORTS'], os.O_RDONLY), 5).decode()\n"
    job.write("train.py", source.replace("    dist.init", take_port + "    dist.init"))
    ports, started = b"".join(b"%05d" % port for port in free_ports(2)), []
    for rank in "01":
        env = {"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "PORTS": pipe_with(rank, ports)}
        started.append(job.start("check", "--json", "train.py", env=env | {"SAMEBITS_HOME": str(job.home / rank)}))
    return [json.loads(process.communicate(timeout=600)[0]) for process in started]


def test_so_does_a_check_of_one_rank_that_any_launcher_has_started(job, pipe_with):
    for report in checks_of_each_rank(job, pipe_with, TRAINING):
        assert report["verdict"] == "reproducible"
        assert any("the ranks on other nodes" in what for what in report["not_observed"])


def test_a_rank_that_another_has_resumed_does_not_diverge(job, pipe_with):
    resume = "dist.broadcast_object_list(done := [3 * os.path.exists('model-0.pt')])\n    for step in range(done[0], 3)"
    source = TRAINING.replace("for step in range(3)", resume).replace("torch.save", "dist.get_rank() or torch.save")
    for report in checks_of_each_rank(job, pipe_with, source):
        assert report["verdict"] == "inconclusive" and "--prepare" in report["reason"]


@pytest.mark.sweep
def test_a_file_that_differs_on_the_second_host_is_named(job, tmp_path_factory):
    other = Project(tmp_path_factory.mktemp("other"))
    other.environment = job.environment
    other.write("train.py", TRAINING), other.write("seed.txt", "5")
    on_each_node(job, lambda node: ["record", "-o", f"a-{node}.sbr"])
    on_each_node(job, lambda node: ["record", "-o", str(job.folder / f"b-{node}.sbr")], then=other)
    findings = {each["cause"]: each["evidence"] for each in job.report("diff", "a-*.sbr", "b-*.sbr")["findings"]}
    assert "seed.txt on the host of rank 1" in findings["data-change"]
