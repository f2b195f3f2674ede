"""MarsRecipe, and whose rate, decay and clip count: the framework's or the optimizer's."""

import copy
import importlib.util
import inspect
import os
import warnings
from functools import partial
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from dist_mars import Mars, ShardedMars

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["transformers", "accelerate", "peft", "lightning"])),
        reason="a framework is not installed",
    ),
]

STEPS = 4
# With an eps this large, the size of a gradient shows in the step, and so does the clip.
# A matrix type would round its direction to bf16, which magnifies the last bit of a clip.
WITHOUT_LR = dict(eps=1e-2, mars_type="adamw")
RECIPE = WITHOUT_LR | dict(lr=0.01)


def llama(lora=False):
    import peft
    import transformers

    torch.manual_seed(0)
    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=24, num_attention_heads=2)
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.5, **sizes)
    model = transformers.LlamaForCausalLM(config)
    if lora:
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)
    return model


def build(folder, choice, lora=False, flags=None, callback=True, **changes):
    """`choice` is optimizer_cls_and_kwargs, or makes an optimizer from the model."""
    import transformers
    from accelerate.state import AcceleratorState

    from dist_mars.integrations.huggingface import ShardedMarsCallback

    AcceleratorState._reset_state(reset_partial_state=True)
    world = dist.get_world_size() if dist.is_initialized() else 1
    settings = dict(
        max_steps=STEPS, save_strategy="no", per_device_train_batch_size=4 // world,
        logging_steps=1, use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    args = transformers.TrainingArguments(str(folder), **settings | changes)
    model = llama(lora)
    rows = [dict(input_ids=row, labels=row) for row in torch.randint(32, (4 * STEPS, 6))]
    given = dict(optimizer_cls_and_kwargs=choice)
    if callable(choice):
        given = dict(optimizers=(choice(model), None))
    callbacks = [ShardedMarsCallback(**flags or {})] if callback else []
    return transformers.Trainer(model, args, None, rows, callbacks=callbacks, **given)


def fit(*args, resume=None, **kwargs):
    trainer = build(*args, **kwargs)
    trainer.train(resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    return trainer


def weights(trainer):
    params = [param.detach() for param in trainer.model.parameters() if param.requires_grad]
    return torch.cat([(p.full_tensor() if isinstance(p, DTensor) else p).flatten() for p in params])


def norms(trainer):
    return [log["grad_norm"] for log in trainer.state.log_history if "grad_norm" in log]


def check_settings(folder):
    from dist_mars.integrations.huggingface import MarsRecipe, ShardedMarsCallback

    def recipe(**options):
        return MarsRecipe, RECIPE | options

    def for_model(**options):
        return partial(Mars.for_model, **RECIPE | options)

    def plain(**options):
        return lambda model: Mars(model.parameters(), **options)

    def by_hand(first, second):
        def make(model):
            head, *rest = model.parameters()
            return Mars([dict(params=[head], **first), dict(params=rest, **second)])

        return make

    def check(choice, expected, **arguments):
        """`expected` runs with no callback and no clip, so that only its own options count."""
        ours = fit(folder, choice, **arguments)
        theirs = fit(folder, expected, callback=False, max_grad_norm=0)
        torch.testing.assert_close(weights(ours), weights(theirs))
        assert norms(ours) == pytest.approx(norms(theirs), rel=1e-5) and min(norms(ours)) > 3
        return weights(ours)

    for make in recipe, for_model:
        at_one = check(make(), for_model())
        at_three = check(make(), for_model(max_grad_norm=3), max_grad_norm=3)
        assert (at_one - at_three).abs().max() > 1e-3
        check(make(max_grad_norm=3), for_model(max_grad_norm=3))
        check(make(max_grad_norm=None), for_model(max_grad_norm=3), max_grad_norm=3)
        check(make(), for_model(), max_grad_norm=0, learning_rate=RECIPE["lr"])
        check(make(), for_model(weight_decay=0.5), weight_decay=0.5)
        for name in "lr", "weight_decay", "max_grad_norm":
            theirs = name.replace("lr", "learning_rate")
            with pytest.raises(ValueError, match=f"{theirs}=0.3, but .* given {name}=0.2"):
                fit(folder, make(**{name: 0.2}), **{theirs: 0.3})
    with pytest.raises(ValueError, match=r"given lr=0\.01"):  # also once it has been copied
        fit(folder, lambda model: copy.deepcopy(for_model()(model)), learning_rate=0.3)
    check(recipe(max_grad_norm=3), for_model(max_grad_norm=3), callback=False)
    check((MarsRecipe, WITHOUT_LR), for_model(lr=0.02), learning_rate=0.02)
    check((MarsRecipe, WITHOUT_LR), for_model(lr=5e-5))
    head = dict(overrides={"lm_head.*": dict(weight_decay=0.1, lr=0.02)})
    check(recipe(**head), for_model(weight_decay=0.5, **head), weight_decay=0.5)

    both = dict(learning_rate=0.02, weight_decay=0.5, max_grad_norm=0)
    check(plain(), plain(lr=0.02, weight_decay=0.5), **both)
    check(plain(lr=torch.tensor(0.02)), plain(lr=0.02, weight_decay=0.5), **both)
    decays = by_hand(dict(lr=0.01, weight_decay=0.5), dict(lr=0.02))
    check(by_hand(dict(lr=0.01, weight_decay=0.5), {}), decays, **both)
    with pytest.raises(ValueError, match=r"weight_decay=0.3, but .*\[0.5, 0.0\]"):
        fit(folder, decays, weight_decay=0.3)
    groups = fit(folder, (Mars, dict(weight_decay=0.5)), learning_rate=0.02).optimizer.param_groups
    assert [(g["initial_lr"], g["weight_decay"]) for g in groups] == [(0.02, 0.5), (0.02, 0.0)]
    late = build(folder, plain(), callback=False, learning_rate=0.02)
    late.add_callback(ShardedMarsCallback())
    with pytest.raises(ValueError, match="a scheduler has already read"):
        late.train()

    fit(folder, recipe(), save_strategy="steps", save_steps=2)
    resumed = fit(folder, recipe(), resume=folder / "checkpoint-2", max_grad_norm=3)
    assert {group["max_grad_norm"] for group in resumed.optimizer.param_groups} == {3}
    assert ">>>" in inspect.getdoc(MarsRecipe)


def check_lightnings_clip(folder):
    import lightning

    from dist_mars.integrations.lightning import ShardedMarsCallback

    class Module(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.model, self.options = llama(), options

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            return Mars.for_model(self.model, **RECIPE, **self.options)

    def fit(clip, algorithm=None, steps=STEPS, resume=None, **options):
        trainer = lightning.Trainer(
            accelerator="cpu", max_steps=steps, callbacks=[ShardedMarsCallback()], logger=False,
            gradient_clip_val=clip, gradient_clip_algorithm=algorithm, enable_progress_bar=False,
            enable_checkpointing=False, enable_model_summary=False,
        )  # fmt: skip
        module = Module(options)
        loader = torch.utils.data.DataLoader(torch.randint(32, (4 * STEPS, 6)), batch_size=4)
        trainer.fit(module, loader, ckpt_path=resume)
        return trainer

    def clips(trainer):
        return {group["max_grad_norm"] for group in trainer.optimizers[0].param_groups}

    at_three = weights(fit(None, max_grad_norm=3))
    for trainer in fit(3), fit(3, max_grad_norm=3), fit(3, max_grad_norm=None):
        torch.testing.assert_close(weights(trainer), at_three)
    assert (weights(fit(0)) - at_three).abs().max() > 1e-3
    assert clips(fit(0)) == clips(fit(3, "value")) == {1}
    with pytest.raises(ValueError, match=r"gradient_clip_val=3, but .* max_grad_norm=2"):
        fit(3, max_grad_norm=2)
    fit(None, steps=2).save_checkpoint(folder / "half.ckpt")
    assert clips(fit(3, resume=folder / "half.ckpt")) == {3}


def check_resumes(folder, cls, **arguments):
    """Returns the last weights, without LoRA and with it, which a resume must reach too."""
    from dist_mars.integrations.huggingface import MarsRecipe

    found = []
    for lora in False, True:
        path = folder / f"lora={lora}"
        run = partial(
            fit, path, (MarsRecipe, dict(eps=1e-2)), lora, learning_rate=0.01, weight_decay=0.5,
            max_grad_norm=0.25, **arguments,
        )  # fmt: skip
        whole = run(save_strategy="steps", save_steps=2)
        optimizer = whole.optimizer.optimizer
        assert type(optimizer) is cls
        assert all(isinstance(p, DTensor) == ("fsdp" in arguments) for p in optimizer.state)
        assert torch.equal(weights(run(resume=path / "checkpoint-2")), weights(whole))
        found.append(weights(whole))
    return found


def allow_fsdp_on_a_cpu():
    """accelerate turns FSDP on only for accelerators. This does the same for gloo."""
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    init = AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        init(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.fsdp_plugin, self.distributed_type = fsdp_plugin, DistributedType.FSDP
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    return mock.patch.object(AcceleratorState, "__init__", with_fsdp)


def scenario(folder):
    from dist_mars.integrations.huggingface import MarsRecipe

    os.chdir(folder)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", ".*without its hook")
    before, rank = dict(os.environ), dist.get_rank()
    ranks.pose_as_torchrun()
    runs = [check_resumes(folder / "ddp", ShardedMars)]
    with allow_fsdp_on_a_cpu():
        for kind in "FULL_STATE_DICT", "SHARDED_STATE_DICT":
            fsdp = dict(fsdp=True, fsdp_config=dict(version=2, state_dict_type=kind))
            runs.append(check_resumes(folder / kind, Mars, **fsdp))
        with pytest.raises(ValueError, match="compress needs a model under DDP"):
            fit(folder, (MarsRecipe, RECIPE), flags=dict(compress=True), **fsdp)
    dist.barrier()
    dist.destroy_process_group()
    os.environ.clear()
    os.environ.update(before)
    if rank == 0:
        return check_settings(folder / "settings")
    alone = check_resumes(folder / "alone", Mars)
    for run in runs:
        # A matrix's direction is in bf16, so each step may differ by one rounding of it.
        torch.testing.assert_close(run, alone, rtol=0, atol=STEPS * 0.01 * 2**-8)
    check_lightnings_clip(folder)


def test_the_recipe_in_each_strategy_and_whose_settings_count(tmp_path):
    """One test, since the frameworks take seconds to import."""
    ranks.run(2, scenario, tmp_path, timeout=240)


def clip_without_the_callback(rank, folder):
    import lightning
    import transformers

    model = llama()
    args = transformers.TrainingArguments(folder, max_grad_norm=5, use_cpu=True, report_to=[])
    rows = [dict(input_ids=x, labels=x) for x in torch.arange(32).view(8, 4)]
    optimizers = Mars.for_model(model, 0.01), None
    with pytest.raises(ValueError, match=r"max_grad_norm=5.*clip again"):
        transformers.Trainer(model, args, train_dataset=rows, optimizers=optimizers).train()

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return Mars.for_model(self, 0.01)

    (module := Module()).net = torch.nn.Linear(2, 2)
    trainer = lightning.Trainer(accelerator="cpu", gradient_clip_val=5, max_steps=1, barebones=True)
    with pytest.raises(ValueError, match=r"gradient_clip_val=5.*clip again"):
        trainer.fit(module, torch.ones(1, 1, 2))


def test_without_the_callback_a_higher_clip_is_refused():
    ranks.run(1, clip_without_the_callback, backend=None)
