"""Jobs under a real Slurm of one node on loopback."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import sys

import pytest
from support import free_ports
from waiting import wait_for

pytestmark = pytest.mark.sweep

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=node Default=YES
"""
TRAINING = """
    import os, random, sys
    import torch
    import torch.distributed as dist

    os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        scale = random.random() if sys.argv[1:] and dist.get_rank() else 1  # origin
        loss = model(torch.randn(8, 4) * scale).square().mean()
        loss.backward()
        optimizer.step()
        print(loss.item())
    if not dist.get_rank():
        torch.save(model.state_dict(), "model.pt")
    dist.destroy_process_group()
"""


@pytest.fixture
def srun(project, tmp_path_factory):
    """The words that start a job of two tasks."""
    if os.geteuid() or not shutil.which("slurmctld"):
        pytest.skip("it needs root and Debian's slurm-wlm, which `make sweep` installs")
    folder, (*ports, rendezvous) = tmp_path_factory.mktemp("slurm"), free_ports(3)
    names = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser()}
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, ports=ports, **names))
    (folder / "munge.key").write_bytes(os.urandom(64))
    project.environment |= {"SLURM_CONF": str(folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}
    project.environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(rendezvous)}
    project.write("train.py", TRAINING)
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]

    def is_idle():
        state = subprocess.run(["sinfo", "-ho%t"], env=project.environment, capture_output=True, text=True)
        return state.stdout.strip() == "idle"

    with contextlib.ExitStack() as stack:

        def start(*command):
            stack.callback(stack.enter_context(subprocess.Popen(command, env=project.environment)).terminate)

        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "node")
        wait_for(is_idle)
        yield ["srun", "-n", "2", sys.executable]


def test_a_clean_job_is_reproducible_and_leaves_no_files(project, srun):
    before = project.snapshot()
    assert project.check("--", *srun, "train.py")["verdict"] == "reproducible"
    assert project.snapshot() == before


def test_a_fault_on_one_rank_is_found(project, srun):
    [finding] = project.check("--", *srun, "train.py", "faulty")["findings"]
    assert (finding["cause"], finding["origin"]["line"]) == ("unseeded-rng", project.line("train.py", "# origin"))
    assert finding["proved"] and finding["first_difference"]["rank"] == 1


def test_a_recording_verifies(project, srun):
    project.record("a.sbr", "--", *srun, "train.py")
    assert project.samebits("verify", "a.sbr", "--", *srun, "train.py").returncode == 0
