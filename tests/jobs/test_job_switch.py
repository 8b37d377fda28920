"""AUTOGRAD_PROBE reaches the workers of every launcher, and no other process says a word."""

import importlib.util
import socket
import sys

import pytest
from job_support import PROBE, STALE, codes, run, write

from autograd_probe import load

TRAIN = """
import torch
import torch.distributed as dist


def train(batches=torch.ones(3, 2, 3)):
    model = torch.nn.Linear(3, 1)
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        model(batch).square().mean().backward()
        optimizer.step()

"""
TORCHRUN = f"""{TRAIN}
dist.init_process_group("gloo")
train()
dist.barrier()
dist.destroy_process_group()
"""
ACCELERATE = f"""{TRAIN}
import accelerate

accelerator = accelerate.Accelerator(cpu=True)
train()
accelerator.end_training()
"""
LIGHTNING = """
import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.layer(batch).square().mean())
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 3)))
"""


@pytest.fixture
def port():
    with socket.socket() as trial:
        trial.bind(("127.0.0.1", 0))
        return str(trial.getsockname()[1])


def switched(folder, program, value, command=(sys.executable,), **variables):
    write(folder / "train.py", program)
    return run(*command, "train.py", folder=folder, AUTOGRAD_PROBE=value, **variables)


def findings_by_file(folder):
    return {path.name: codes(load(path)) for path in folder.glob("*.json")}


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate", "lightning"])
def test_each_rank_of_a_launcher_saves_its_own_report(tmp_path, port, launcher):
    if launcher != "torchrun" and not importlib.util.find_spec(launcher):
        pytest.skip(f"needs {launcher}")
    program, command = {
        "torchrun": (TORCHRUN, f"torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"),
        "accelerate": (ACCELERATE, f"accelerate launch --multi_gpu --num_processes 2 --main_process_port {port}"),
        "lightning": (LIGHTNING, "python"),
    }[launcher]
    done = switched(tmp_path, program, "-o out.json", command.split(), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    assert done.returncode == 0, done.stderr
    assert findings_by_file(tmp_path) == {"out.json": ["stale-gradient"], "out.rank1.json": ["stale-gradient"]}
    assert done.stderr.count("warning[stale-gradient]") == 2 and "nothing was recorded" not in done.stderr


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_workers_without_a_rank_share_no_file_and_loaders_write_none(tmp_path, method):
    program = f"""{TRAIN}
def worker(index):
    train(torch.utils.data.DataLoader(torch.ones(3, 3), num_workers=1, multiprocessing_context="fork"))

if __name__ == "__main__":
    torch.multiprocessing.start_processes(worker, nprocs=2, start_method={method!r})
"""
    done = switched(tmp_path, program, "-o out.json")
    assert done.returncode == 0, done.stderr
    found = findings_by_file(tmp_path)
    assert list(found.values()) == [["stale-gradient"]] * 2 and "out.json" not in found


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_loaders_worker_runs_unprobed(tmp_path, method):
    program = f"""
import torch

def is_probed(_=None):
    return torch.overrides.has_torch_function((torch.ones(1),))

if __name__ == "__main__":
    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=is_probed, multiprocessing_context={method!r})
    print(is_probed(), *loader)
"""
    done = switched(tmp_path, program, "1")
    assert (done.stdout, done.stderr) == ("True False\n", "")


@pytest.mark.parametrize("value", ["--stpes 3", "-o 'open", "-o missing/out.json", "yes"])
def test_a_wrong_value_gives_one_line_and_the_job_goes_on(tmp_path, value):
    done = switched(tmp_path, STALE + "print('done')", value)
    assert (done.returncode, done.stdout) == (0, "done\n")
    (line,) = done.stderr.splitlines()
    assert line.startswith("autograd-probe: AUTOGRAD_PROBE is ignored: ")


@pytest.mark.parametrize("value, imported", [("", "False False"), ("0", "False False"), ("1", "True False")])
def test_the_switch_imports_no_more_than_it_needs(tmp_path, value, imported):
    done = switched(tmp_path, "import sys; print('autograd_probe' in sys.modules, 'torch' in sys.modules)", value)
    assert (done.stdout.strip(), done.stderr) == (imported, "")


@pytest.mark.parametrize("command", [(sys.executable,), (*PROBE, "run")], ids=["python", "runner"])
def test_an_error_is_explained_once(tmp_path, command):
    program = "import torch\ngate = torch.ones(2, requires_grad=True).exp()\ngate *= 2\ngate.sum().backward()"
    done = switched(tmp_path, program, "1", command)
    assert (done.returncode, done.stderr.count("error[inplace-modified]")) == (1, 1)


def test_strict_fails_the_job(tmp_path):
    done = switched(tmp_path, STALE + "print('done')", "--strict")
    assert (done.returncode, done.stdout) == (1, "done\n")
