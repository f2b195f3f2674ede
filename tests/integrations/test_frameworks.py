"""Hugging Face, Lightning and accelerate: ShardedMars on two ranks against Mars in the same one.

A framework takes seconds to import, so each has one test on two ranks, and one process that then
resumes what they saved.
"""

import contextlib
import copy
import gc
import importlib.util
import os
import signal
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from models import OPTIONS, Net, batch, loss_of, timm_run, train
from oracles import assert_same_state, assert_same_training, timm_optim
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from dist_mars import Mars, ShardedMars
from dist_mars.integrations import common
from dist_mars.sharding.ddp import grads, hook
from dist_mars.sharding.ddp.mean_grad.tensor import MeanGrad
from dist_mars.sharding.ddp.options import HookOptions

STEPS, CLIP = 4, 0.5
# The first step overflows fp16, and the next ones do not.
SCALER = dict(init_scale=2.0**24, backoff_factor=2.0**-18)
OVERLAPPED = dict(flags=dict(overlap_gather=True, shard_grads=False))
SAVED_A_SHARD = r"consolidate_state_dict\(\).*dist_mars\.integrations"
IN_BACKWARD = dict(flags=dict(step_in_backward=True))


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def micro_batch(index):
    return batch(index, whole=world() == 1)


@contextlib.contextmanager
def hook_runs(expected=True, gathers=False, flags=None):
    """Gradients are reduced by us, under these flags, and gathered only if that is expected."""

    def spy(cls, name):
        return mock.patch.object(cls, name, autospec=True, side_effect=getattr(cls, name))

    with (
        spy(hook.DdpHook, "_finish") as reduces,
        spy(grads, "_gather_bucket") as gathered,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", ".*[sS]hard")
        modes, finish = set(), reduces.side_effect

        def note_mode(self, *args, **kwargs):
            modes.add(self.owner.sharding.options)
            finish(self, *args, **kwargs)

        reduces.side_effect = note_mode
        yield
    assert modes == ({HookOptions(**flags or {})} if expected else set())
    assert gathers is None or gathered.called == gathers


def read_norms(model):
    """Reads what needs no collective."""
    found = [p.grad for p in model.parameters() if p.grad is not None]
    return [grad.norm().item() for grad in found if torch.isfinite(grad).all()]


def read_values(model):
    return [float(p.grad.abs().numpy().max()) for p in model.parameters() if p.grad is not None]


class Reader:
    """Reads on rank 0 alone, and then joins a collective, as a synced log does."""

    def __init__(self, read):
        self.read, self.seen = read, []

    def __call__(self, model):
        if dist.get_rank() == 0:
            self.seen += self.read(model)
        dist.barrier()
        dist.all_reduce(total := torch.ones(1))
        assert total == 2


def check_readers(fit):
    """`fit(cls, reader)` calls the reader from the framework's hooks."""
    for read in read_norms, read_values:
        ours, theirs = Reader(read), Reader(read)
        with hook_runs(gathers=True):
            run = fit(ShardedMars, ours)
        assert_same_run(run, fit(Mars, theirs))
        assert bool(ours.seen) == (dist.get_rank() == 0)
        assert ours.seen == pytest.approx(theirs.seen, rel=1e-3, abs=1e-6)


def assert_same_run(ours, theirs):
    """Each is an optimizer, and the norms that were logged. Ours may have been resumed."""
    assert_same_training(ours[0], theirs[0])
    assert ours[1] and all(type(norm) is float for norm in ours[1])
    assert ours[1] == pytest.approx(theirs[1][-len(ours[1]) :], rel=2e-5, nan_ok=True)


def assert_whole(stored, expected):
    assert stored["state"].keys() == expected["state"].keys()
    for key, entry in stored["state"].items():
        assert not any(isinstance(value, DTensor) for value in entry.values())
        assert_same_state(entry, expected["state"][key])


def check_two_ranks(fit, variants):
    """`fit(cls, name, resume, **variant)` saves half-way, under `name`."""
    expected = fit(Mars, "plain")
    assert sum(norm > 2 * CLIP for norm in expected[1]) >= 2
    with hook_runs():
        assert_same_run(fit(ShardedMars, "ours"), expected)
    for saved in "ours", "plain":
        with hook_runs(), watch_loads():
            assert_same_run(fit(ShardedMars, "resumed", saved), expected)
    for variant in variants:
        fp16 = variant.get("precision") == "fp16"
        has_hook = "on_before_optimizer_step" in vars(variant.get("kind", object))
        with hook_runs(gathers=None if fp16 else has_hook, flags=variant.get("flags")):
            ours = fit(ShardedMars, "variant", **variant)
        assert_same_run(ours, fit(Mars, "variant", **variant))
        if fp16:
            assert 0 < int(next(iter(ours[0].state.values()))["step"]) < STEPS
    with hook_runs(False):
        fit(torch.optim.AdamW, "other")
    with pytest.raises(TypeError, match="overlap_gathers"):
        fit(ShardedMars, "refused", flags=dict(overlap_gathers=True))
    with pytest.raises(ValueError, match="Invalid reduce_dtype"):
        fit(ShardedMars, "refused", flags=dict(reduce_dtype=torch.int8))
    return expected


def check_one_process(fit):
    expected = fit(Mars, "alone")
    with hook_runs(False):
        assert_same_run(fit(ShardedMars, "alone"), expected)
        assert_same_run(fit(ShardedMars, "alone", "ours"), expected)


def options_for(cls):
    return {} if cls is torch.optim.AdamW else dict(OPTIONS)


def give_scaler(accelerator):
    """What accelerate does for fp16, but only on a GPU."""
    accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
    accelerator.scaler = torch.amp.GradScaler("cpu", **SCALER)


def forget_accelerator():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()  # it is a singleton, which refuses another precision


def hugging_face(folder):
    import transformers

    from dist_mars.integrations.huggingface import ShardedMarsCallback

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = Net(channels_last=False)
            self.net.twin.weight = torch.nn.Parameter(torch.eye(7))  # safetensors refuses a tie

        def forward(self, x, labels):
            return {"loss": 10 * (self.net(x).float() - labels).square().mean()}

    data = [dict(x=x, labels=y) for step in range(STEPS) for x, y in zip(*batch(step, whole=True))]

    def build(cls, name, precision=None, given=False, callbacks=(), flags=None, **changes):
        forget_accelerator()
        settings = dict(
            max_steps=STEPS, save_steps=2, logging_steps=1, max_grad_norm=CLIP, weight_decay=0.1,
            per_device_train_batch_size=6 // world(), gradient_accumulation_steps=2,
            bf16=precision == "bf16", use_cpu=True, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        args = transformers.TrainingArguments(str(folder / name), **settings | changes)
        model, choice = Model(), dict(optimizer_cls_and_kwargs=(cls, options_for(cls)))
        if given:
            choice = dict(optimizers=(cls(model.parameters(), **OPTIONS), None))
        callbacks = [ShardedMarsCallback(**flags or {}), *callbacks]
        trainer = transformers.Trainer(
            model, args, train_dataset=data, eval_dataset=data, callbacks=callbacks, **choice
        )
        if precision == "fp16":
            give_scaler(trainer.accelerator)
        return trainer

    def fit(cls, name, resume=None, twice=False, **variant):
        trainer = build(cls, name, **variant)
        for _ in range(1 + twice):
            trainer.train(resume and str(folder / resume / "checkpoint-2"))
            trainer.accelerator.wait_for_everyone()
        norms = [log["grad_norm"] for log in trainer.state.log_history if "grad_norm" in log]
        return trainer.optimizer, norms

    if world() == 1:
        return check_one_process(fit)
    variants = [dict(given=True), dict(twice=True), dict(max_grad_norm=0.0)]
    variants += [OVERLAPPED, dict(**IN_BACKWARD, max_grad_norm=0.0)]
    expected, _ = check_two_ranks(fit, [*variants, dict(precision="bf16"), dict(precision="fp16")])

    with pytest.raises(ValueError, match="max_grad_norm=0"):
        fit(ShardedMars, "refused", **IN_BACKWARD)

    def monitor(reader):
        class Monitor(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, *_, model, **kwargs):
                reader(model)

            on_optimizer_step = on_pre_optimizer_step

        return Monitor()

    check_readers(lambda cls, reader: fit(cls, "read", callbacks=[monitor(reader)]))
    with hook_runs(gathers=True):  # a callback that only one rank has
        fit(ShardedMars, "read", callbacks=[] if dist.get_rank() else [monitor(read_values)])

    class AsksLast(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = state.global_step == STEPS

    best = dict(save_strategy="best", eval_strategy="steps", metric_for_best_model="loss")
    for i, way in enumerate(
        [
            dict(save_strategy="no", callbacks=[AsksLast()]),
            dict(save_strategy="epoch"),
            dict(save_steps=1, save_total_limit=1),
            dict(**best, eval_steps=STEPS, load_best_model_at_end=True),
            dict(save_on_each_node=True),
        ]
    ):
        trainer, written = build(ShardedMars, f"way {i}", **way), []
        with watch_saves("optimizer.pt", written), as_two_nodes("save_on_each_node" in way):
            trainer.train()
        assert bool(written) == (dist.get_rank() == 0 or "save_on_each_node" in way)
        if written:
            assert_whole(written[-1], expected.state_dict())

    def llama(choose):
        forget_accelerator()
        sizes = dict(vocab_size=32, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        settings = dict(max_steps=2, use_cpu=True, report_to=[], disable_tqdm=True)
        args = transformers.TrainingArguments(str(folder / "llama"), **settings)
        rows = [dict(input_ids=x, labels=x) for x in torch.arange(32).view(8, 4)]
        callbacks = [ShardedMarsCallback(compress=True)]
        trainer = transformers.Trainer(
            model, args, None, rows, callbacks=callbacks, **choose(model)
        )
        return trainer.train().training_loss

    assert llama(lambda model: dict(optimizers=(ShardedMars.for_model(model, 0.01), None))) < 3.6
    for cls in Mars, ShardedMars:
        with pytest.raises(ValueError, match=r"embed_tokens.*for_model"):
            llama(lambda _, cls=cls: dict(optimizer_cls_and_kwargs=(cls, dict(mars_type="muon"))))
    with pytest.raises(ValueError, match=r"embed_tokens.*for_model"):
        llama(lambda model: dict(optimizers=(Mars(model.parameters(), mars_type="muon"), None)))
    with pytest.raises(ValueError, match="enable_jit_checkpoint"):
        fit(ShardedMars, "refused", enable_jit_checkpoint=True)
    with mock.patch.object(ShardedMarsCallback, "on_init_end"):
        trainer = build(ShardedMars, "rank 0 alone")
    trainer.remove_callback(ShardedMarsCallback)
    with pytest.raises(RuntimeError, match=SAVED_A_SHARD):
        trainer.train()
    assert trainer.state.global_step == 2
    dist.barrier()
    trainer = build(ShardedMars, "refused")
    trainer.create_optimizer_and_scheduler(STEPS)
    if dist.get_rank() == 1:  # which ends the job
        with pytest.raises(ValueError, match=r"another rank's shard.*full_state_dict"):
            trainer._load_optimizer_and_scheduler(str(folder / "rank 0 alone/checkpoint-2"))


@contextlib.contextmanager
def watch_saves(name, written):
    """A shard must never reach the disk, not even to be replaced."""
    save = torch.save

    def watched(stored, path, *args, **kwargs):
        if str(path).endswith(name):
            assert_whole(stored, stored)
            written.append(copy.deepcopy(stored))
        save(stored, path, *args, **kwargs)

    with mock.patch.object(torch, "save", watched):
        yield


@contextlib.contextmanager
def watch_loads():
    """The whole state must stay on the CPU, also if it was written from a GPU."""
    load, places = torch.load, []

    def watched(file, *args, **kwargs):
        stored = load(file, *args, **kwargs)
        if "param_groups" in stored:
            places.append((kwargs["map_location"], kwargs.get("mmap")))
        elif "optimizer_states" in stored:  # Lightning's own choice: a storage stays as it is read
            assert kwargs["map_location"](file, "cuda:0") is file
            places.append(("cpu", True))
        return stored

    with mock.patch.object(torch, "load", watched):
        yield
        assert torch.load is watched
    assert places == [("cpu", True)]


def assert_not_mapped(folder):
    """A tensor that still lay in a file would break when the next save replaces that."""
    gc.collect()
    with contextlib.suppress(FileNotFoundError), open("/proc/self/maps") as maps:
        assert str(folder) not in maps.read()


def as_two_nodes(wanted):
    from accelerate.state import PartialState

    changes = {"local_process_index": 0} if wanted else {}
    return mock.patch.dict(PartialState._shared_state, changes)


def accelerate(folder):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    from dist_mars.integrations.accelerate import enable_sharded_mars

    def fit(cls, name, resume=None, precision=None, each_node=False, flags=None, enable=True):
        forget_accelerator()
        accelerator = Accelerator(
            cpu=True,
            gradient_accumulation_steps=2,
            mixed_precision="bf16" if precision == "bf16" else "no",
            project_config=ProjectConfiguration(save_on_each_node=each_node),
        )
        if precision == "fp16":
            give_scaler(accelerator)
        net, norms = Net(), []
        model, optimizer = accelerator.prepare(net, cls(net.parameters(), **options_for(cls)))
        if cls is ShardedMars and world() > 1:
            with pytest.raises(ValueError, match=r"accelerator\.prepare returned"):
                enable_sharded_mars(accelerator, net, optimizer)
        if enable:
            enable_sharded_mars(accelerator, model, optimizer, **flags or {})
        if resume:
            accelerator.load_state(folder / resume)
            assert_not_mapped(folder / resume)
        for i in range(STEPS if resume else 0, 2 * STEPS):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, *micro_batch(i), i))
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), CLIP)
                    if accelerator.is_main_process:
                        assert f"{norm:.4f}"  # on one rank alone
                    norms.append(norm.item())
                if not enable and i == STEPS + 1:  # the first step after the save
                    with pytest.raises(RuntimeError, match=SAVED_A_SHARD):
                        optimizer.step()
                    return None
                optimizer.step()
                optimizer.zero_grad()
            if i == STEPS - 1:
                path = folder / name / (str(dist.get_rank()) if each_node else "")
                accelerator.save_state(path, safe_serialization=False)
                accelerator.wait_for_everyone()
        with mock.patch.object(dist, "destroy_process_group"):
            accelerator.end_training()
        assert all(type(param) is torch.nn.Parameter for param in net.parameters())  # have landed
        return optimizer, norms

    if world() == 1:
        return check_one_process(fit)
    check_two_ranks(fit, [OVERLAPPED, dict(precision="bf16"), dict(precision="fp16")])
    written = []
    with watch_saves("optimizer.bin", written), as_two_nodes(True):
        fit(ShardedMars, "nodes", each_node=True)
    assert_whole(written[0], torch.load(folder / "plain/optimizer.bin"))
    assert fit(ShardedMars, "rank 0 alone", enable=False) is None


@contextlib.contextmanager
def as_slurm_job(package):
    """Slurm's variables, and a stand-in for what runs scontrol."""
    rank, size = dist.get_rank(), world()
    values = dict(JOB_ID=7, NTASKS=size, NTASKS_PER_NODE=size, PROCID=rank, LOCALID=rank, NODEID=0)
    with (
        mock.patch.dict(os.environ, {f"SLURM_{key}": str(value) for key, value in values.items()}),
        mock.patch(f"{package}.trainer.connectors.signal_connector.call", return_value=0) as call,
    ):
        yield call


def lightning(folder, package="lightning.pytorch"):
    pl = importlib.import_module(package)

    from dist_mars.integrations.lightning import ShardedMarsCallback

    class Module(pl.LightningModule):
        def __init__(self, cls):
            super().__init__()
            self.net, self.cls, self.norms = Net(), cls, []

        def training_step(self, _, index):
            return loss_of(lambda x: self.net(x).float(), *micro_batch(index), index)

        def configure_optimizers(self):
            return self.cls(self.parameters(), **options_for(self.cls))

        def configure_gradient_clipping(self, *args, **kwargs):
            found = [p.grad for p in self.parameters() if p.grad is not None]
            if not isinstance(self, Logs):
                self.norms.append(torch.nn.utils.get_total_norm(found).item())
            super().configure_gradient_clipping(*args, **kwargs)

    class Logs(Module):
        def on_before_optimizer_step(self, optimizer):
            norms = pl.utilities.grad_norm(self, 2)
            self.log_dict(norms)
            self.norms.append(norms["grad_2.0_norm_total"].item())

    class Manual(Module):
        automatic_optimization = False

        def training_step(self, _, index):
            self.manual_backward(super().training_step(_, index))
            if index % 2:
                self.norms.append(torch.nn.utils.clip_grad_norm_(self.parameters(), CLIP).item())
                self.optimizers().step()
                self.optimizers().zero_grad()

    class Unfreezes(Module):
        def on_train_batch_start(self, _, index):
            self.net.frozen.requires_grad_(index >= 2)

    def fit(
        cls, name, resume=None, kind=Module, precision=None, twice=False, first=(), flags=None,
        **changes,
    ):  # fmt: skip
        module, settings, ours = kind(cls), {}, ShardedMarsCallback(**flags or {})
        if kind is not Manual:
            settings = dict(gradient_clip_val=CLIP, accumulate_grad_batches=2)
        if precision == "fp16":
            scaler = torch.amp.GradScaler("cpu", **SCALER)
            settings["plugins"] = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        elif precision:
            settings["precision"] = "bf16-mixed"
        for _ in range(1 + twice):
            saver = pl.callbacks.ModelCheckpoint(
                folder / name, "{step}", save_top_k=-1, every_n_train_steps=2
            )
            trainer = pl.Trainer(
                accelerator="cpu", devices=world(), strategy="ddp" if world() > 1 else "auto",
                max_steps=STEPS, callbacks=[*first, ours, saver], logger=False,
                enable_progress_bar=False, enable_model_summary=False, **settings | changes,
            )  # fmt: skip
            file = "hpc_ckpt_1.ckpt" if resume == "slurm" else "step=2.ckpt"
            path = resume and folder / resume / file
            loader = torch.utils.data.DataLoader(range(2 * STEPS * world()))
            trainer.fit(module, loader, ckpt_path=path)
        for param in module.parameters():
            assert type(param) is torch.nn.Parameter and not isinstance(param.grad, MeanGrad)
        return trainer.optimizers[0], module.norms

    def with_reader(cls, reader):
        class Reads(Module):
            def on_before_optimizer_step(self, optimizer):
                reader(self)

        after = pl.callbacks.LambdaCallback(on_after_backward=lambda _, module: reader(module))
        return fit(cls, "read", kind=Reads, first=[after])

    class Signalled(Module):
        """Rank 1 hears in step 2, during accumulation, and rank 0 a step later. Then both again."""

        def training_step(self, _, index):
            if index == (2 if self.global_rank else 4):
                signal.raise_signal(signal.SIGUSR1)
            return super().training_step(_, index)

        def on_train_epoch_end(self):
            signal.raise_signal(signal.SIGUSR1)

    if world() == 1:
        assert_same_run(fit(ShardedMars, "alone", "slurm"), fit(Mars, "alone"))
        return check_one_process(fit)
    with as_slurm_job(package) as scontrol:
        environment = importlib.import_module(f"{package}.plugins.environments").SLURMEnvironment()
        slurm = dict(plugins=environment, kind=Signalled)
        fit(ShardedMars, "signalled", **slurm, **OVERLAPPED, default_root_dir=folder / "slurm")
    requeues = [mock.call(["scontrol", "requeue", "7"])] * 2
    assert scontrol.call_args_list == ([] if dist.get_rank() else requeues)
    saved = sorted((folder / "slurm").iterdir())
    assert [torch.load(path)["global_step"] for path in saved] == [2, STEPS]
    check_readers(with_reader)
    with pytest.raises(RuntimeError, match=r"'net.frozen.weight' was frozen.*between two calls"):
        fit(ShardedMars, "refused", kind=Unfreezes)
    if package != "lightning.pytorch":
        pl.Trainer(accelerator="cpu", logger=False, callbacks=ShardedMarsCallback())
        return check_two_ranks(fit, [])
    variants = [dict(kind=Logs), dict(kind=Manual), dict(twice=True), OVERLAPPED]
    variants += [dict(**IN_BACKWARD, kind=Logs, gradient_clip_val=None)]
    variants += [dict(gradient_clip_algorithm="value"), dict(precision="bf16")]
    check_two_ranks(fit, [*variants, dict(precision="fp16"), dict(precision="fp16", kind=Logs)])


def older_lightning(folder):
    lightning(folder, "pytorch_lightning")


def then_alone(scenario, folder):
    os.chdir(folder)
    warnings.simplefilter("ignore")
    before, rank = dict(os.environ), dist.get_rank()
    ranks.pose_as_torchrun()
    scenario(folder)
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        os.environ.clear()
        os.environ.update(before)
        if state := sys.modules.get("accelerate.state"):
            state.AcceleratorState._reset_state(reset_partial_state=True)
        scenario(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "package"),
    [
        (hugging_face, "transformers"),
        (lightning, "lightning"),
        (older_lightning, "pytorch_lightning"),
        (accelerate, "accelerate"),
    ],
)
def test_training_saving_and_resuming(scenario, package, tmp_path):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    ranks.run(2, then_alone, scenario, tmp_path, timeout=240)


@pytest.mark.ranks(2)
def test_a_hook_that_cannot_be_registered_is_named():
    def start(prepare, **flags):
        ddp = DistributedDataParallel(Net())
        optimizer = ShardedMars(ddp.parameters(), **OPTIONS)
        prepare(ddp)
        common.start_hook(optimizer, torch.nn.Sequential(ddp), **flags)
        return ddp, optimizer

    for reason, prepare in {
        "allreduce_hook": lambda ddp: ddp.register_comm_hook(None, default_hooks.allreduce_hook),
        "ALLREDUCE": lambda ddp: ddp._register_builtin_comm_hook(
            dist.BuiltinCommHookType.ALLREDUCE
        ),
        "skip_all_reduce": lambda ddp: setattr(ddp, "skip_all_reduce_unused_params", True),
    }.items():
        with pytest.warns(UserWarning, match=f"without its hook.*{reason}"):
            ddp, optimizer = start(prepare)
        with pytest.raises(ValueError, match=f"overlap_gather.*{reason}"):
            start(prepare, overlap_gather=True)
        with hook_runs(False):
            assert_same_training(train(ddp, optimizer), timm_run())
    with pytest.raises(ValueError, match="post-local SGD"):
        start(lambda ddp: ddp.register_comm_hook(None, post_localSGD_hook.post_localSGD_hook))


@pytest.mark.slow
def test_no_framework_is_imported_until_it_is_used():
    code = (
        "import sys, dist_mars.integrations as package, dist_mars.integrations.common\n"
        "assert not {'accelerate', 'lightning', 'transformers'} & set(sys.modules)\n"
        "assert not hasattr(package, 'other')\n"
    )
    if importlib.util.find_spec("accelerate"):
        code += "package.accelerate.enable_sharded_mars"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_timms_factory_takes_our_class():
    factory, optimizers = timm_optim()._optim_factory, []
    factory.default_registry.register(factory.OptimInfo("distmars", Mars, has_betas=True))
    for choice in "distmars", "mars":
        model = Net()
        optimizers.append(
            train(model, timm_optim().create_optimizer_v2(model, choice, **OPTIONS), whole=True)
        )
    assert type(optimizers[0]) is Mars
    assert_same_training(*optimizers)
