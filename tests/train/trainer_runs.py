"""Small trainer runs, for the tests in this folder."""

import contextlib
import gc
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import ranks
import torch
import torch.distributed as dist

from dist_mars import cli
from dist_mars.train import loop, step
from dist_mars.train.checkpoints.run_folder import run_config
from dist_mars.train.loop import train
from dist_mars.train.metrics import read_metrics
from dist_mars.train.models.build import build_model
from dist_mars.train.models.weights import allocate
from dist_mars.train.settings.config import load_config
from dist_mars.train.world import World

ROOT = Path(__file__).parents[2]
TEXT = "".join(f"Línea {n}: {n} times {n % 7} is {n * (n % 7)}.\n" for n in range(300))
TINY = (
    "device=cpu model.width=16 model.heads=2 model.layers=1 model.seq_len=16 batch_size=5 steps=6 "
    "schedule.warmup_steps=4 eval.every=3 eval.sequences=7 checkpoint.every=3 log.progress=false"
)
LLAMA = "model=tiny_llama model.config.hidden_size=16 model.config.intermediate_size=24"
MIXTRAL = (
    f"{LLAMA} model.config.model_type=mixtral +model.config.num_local_experts=4 "
    "+model.config.router_aux_loss_coef=0.5"
)
BIGRAM = "model=custom model._target_=own_models.Bigram +model.widths=[8,6]"


def tiny(folder, name, *overrides):
    """The overrides of a tiny run on TEXT, in `folder / name`."""
    text = folder / "text.txt"
    if not text.exists():
        text.write_text(TEXT, encoding="utf-8")
    paths = [f"data.path={text}", f"data.cache_dir={folder}/cache", f"run_dir={folder / name}"]
    return [*TINY.split(), *paths, *overrides]


def this_world():
    background = dist.new_group(backend="gloo")
    return World(dist.get_rank(), dist.get_world_size(), torch.device("cpu"), background)


def train_here(overrides):
    """Trains in this process, as a rank of the process group that exists."""
    return train(run_config(overrides), this_world())


def train_all(runs):
    loop.plot_loss = lambda run_dir: None  # slower than these runs
    world = this_world()
    for overrides in runs:  # composing a config takes as long as its run, so one rank does it
        train(world.gather(None if world.rank else run_config(overrides))[0], world)


def column(run_dir, key="loss"):
    return [row[key] for row in read_metrics(run_dir) if key in row]


def last_step(run_dir):
    return max(column(run_dir, "step"), default=0)


def llmc(tokens, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    return header.tobytes() + np.asarray(tokens, dtype).tobytes()


def built(overrides):
    """The model, with its first weights."""
    blueprint = build_model(load_config(overrides))
    allocate(blueprint.model, "cpu")
    blueprint.initialize(torch.device("cpu"))
    return blueprint.model


def wait_until(reached, *processes, timeout=150):
    deadline = time.monotonic() + timeout
    while not reached():
        assert all(process.poll() is None for process in processes), "ended too early"
        assert time.monotonic() < deadline, f"not reached in {timeout} s"
        time.sleep(0.03)


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def kill_family(process):
    for member in [*family(process), process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait(30)


class Forked:
    """`dist-mars ARGS` as a `Popen`, but forked from a server that has already imported torch."""

    def __init__(self, args, log, env):
        self._process = ranks.CONTEXT.Process(target=_run_command, args=(args, log, env))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        self.returncode = self._process.exitcode
        return self.returncode

    def wait(self, timeout):
        self._process.join(timeout)
        assert self.poll() is not None, f"still running after {timeout} s"
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


def _run_command(args, log, env):
    gc.freeze()  # or the collector would walk all that the server imported
    os.environ.clear()
    os.environ.update(env)
    os.chdir(log.parent)
    torch.set_num_threads(1)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    cli.main(list(map(str, args)))


@contextlib.contextmanager
def started(command, log, **environment):
    """Starts a process, and kills it with its children afterwards.

    A command that begins with the bare word `dist-mars` is forked, which saves seconds of imports.
    """
    env = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    with open(log, "a") as file:
        if command[0] == "dist-mars":
            process = Forked(command[1:], log, env)
        else:
            process = subprocess.Popen(command, stdout=file, stderr=file, env=env, cwd=log.parent)
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_family(process)
        print(log.read_text()[-4000:])


def with_model(folder, name, model, *overrides):
    """As `tiny`, with the overrides in `model` for those of the GPT."""
    own = [word for word in tiny(folder, name) if not word.startswith("model.")]
    return [*own, *model.split(), "model.seq_len=16", *overrides]


def before_step(monkeypatch, action):
    def train_step(strategy, batch, cfg, world, number):
        action(number, batch)
        return step.train_step(strategy, batch, cfg, world, number)

    monkeypatch.setattr(loop, "train_step", train_step)


def saved(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())
