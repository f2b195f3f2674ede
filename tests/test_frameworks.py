"""Hugging Face Trainer, Lightning and timm's factory, with their own saving and resuming."""

import importlib.util
import os

import pytest
import ranks
import torch
import torch.distributed as dist
from models import OPTIONS, Net, batch, loss_of, timm_run, train
from oracles import assert_same_training, timm_optim

from dist_mars import Mars, ShardedMars


def hugging_face(folder):
    import transformers

    ids = torch.randint(32, (4, 8))

    def model():
        torch.manual_seed(0)
        drops = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
        config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1, **drops)
        return transformers.GPT2LMHeadModel(config)

    def fit(cls, name, resume=None, recipe=False):
        class SaveEveryShard(transformers.TrainerCallback):
            def on_save(self, args, state, control, **kwargs):
                if whole := optimizer.full_state_dict(to=0):
                    torch.save(
                        whole, f"{args.output_dir}/checkpoint-{state.global_step}/optimizer.pt"
                    )

        args = transformers.TrainingArguments(
            str(folder / name), max_steps=4, save_steps=2, per_device_train_batch_size=2,
            lr_scheduler_type="constant", use_cpu=True, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        net = model()
        optimizer = cls(net.parameters(), **OPTIONS)
        transformers.Trainer(
            net, args, train_dataset=[{"input_ids": row, "labels": row} for row in ids],
            optimizers=(optimizer, None), callbacks=[SaveEveryShard()] * recipe,
        ).train(resume and str(folder / resume / "checkpoint-2"))  # fmt: skip
        dist.barrier()
        return optimizer

    expected = fit(timm_optim().Mars, "timm")
    for cls in Mars, ShardedMars:
        assert_same_training(fit(cls, cls.__name__, recipe=cls is ShardedMars), expected)
        assert_same_training(fit(cls, "resumed", resume=cls.__name__), expected)
    fit(ShardedMars, "rank 0 alone")
    with pytest.raises(ValueError, match=r"another rank's shard.*full_state_dict"):
        fit(ShardedMars, "refused", resume="rank 0 alone")


def lightning(folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, cls):
            super().__init__()
            self.net, self.cls = Net(), cls

        def training_step(self, _):
            return loss_of(self.net, *batch(self.global_step), self.global_step)

        def configure_optimizers(self):
            return self.cls(self.parameters(), **OPTIONS)

    def fit(cls, name, resume=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(folder / name, "{step}", save_top_k=-1)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_steps=4, gradient_clip_val=2.0,
            callbacks=[saver], logger=False, enable_progress_bar=False,
        )  # fmt: skip
        path = resume and folder / resume / "step=2.ckpt"
        trainer.fit(Module(cls), torch.utils.data.DataLoader(range(4)), ckpt_path=path)
        return trainer.optimizers[0]

    expected = timm_run(steps=4, clip=2.0)
    for cls in Mars, ShardedMars:
        assert_same_training(fit(cls, cls.__name__), expected)
        assert_same_training(fit(cls, "resumed", resume=cls.__name__), expected)


def under_torchrun(scenario, folder):
    os.chdir(folder)
    ranks.pose_as_torchrun()
    scenario(folder)


@pytest.mark.parametrize(
    ("scenario", "package"), [(hugging_face, "transformers"), (lightning, "lightning")]
)
def test_training_saving_and_resuming(scenario, package, tmp_path):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    ranks.run(2, under_torchrun, scenario, tmp_path, timeout=240)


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
