"""help() names every argument with its default, and its examples run."""

import copy
import doctest
import importlib
import inspect
import os

import manual
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dist_mars
from dist_mars import Mars, ShardedMars, _FunctionalMars, cli, param_groups


def public(cls):
    """The class, and those of its methods that we wrote. The `join_` ones only refuse."""
    methods = inspect.getmembers(cls, inspect.isroutine)
    ours = [(n, m) for n, m in methods if str(getattr(m, "__module__", "")).startswith("dist_mars")]
    return [cls, *(method for name, method in ours if not name.startswith(("_", "join_")))]


def assert_explained(thing, signature=None):
    text = inspect.getdoc(thing)
    assert ">>>" in text, thing
    for name, argument in inspect.signature(signature or thing).parameters.items():
        default = "" if argument.default is argument.empty else f" (default {argument.default!r})"
        if name not in ("self", "flags") and not (signature and not default):
            assert f"    {name}{default}:" in text, (thing, name)


@pytest.mark.parametrize("cls", [Mars, ShardedMars, _FunctionalMars])
def test_every_argument_is_explained(cls):
    for thing in param_groups, *public(cls):
        assert_explained(thing)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["huggingface", "lightning", "accelerate"])
def test_the_integrations_explain_the_hooks_flags(name):
    pytest.importorskip(name.replace("huggingface", "transformers"))
    module = importlib.import_module(f"dist_mars.integrations.{name}")
    entry = getattr(module, "ShardedMarsCallback", None) or module.enable_sharded_mars
    assert_explained(entry, ShardedMars.register_ddp)


@pytest.mark.ranks(2)
def test_the_examples_run(tmp_path):
    os.chdir(tmp_path)
    for cls in Mars, ShardedMars, _FunctionalMars:
        for thing in param_groups, *public(cls):
            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
            names = vars(dist_mars) | dict(torch=torch, rank=dist.get_rank(), batch=torch.ones(4))
            names |= dict(model=model, ddp=torch.nn.parallel.DistributedDataParallel(model))
            mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
            names["hsdp"] = fully_shard(copy.deepcopy(model), mesh=mesh)
            if cls is ShardedMars:
                names["model"] = names["ddp"]
            for text in cls.__doc__, *[inspect.getdoc(thing)] * (thing is not cls):
                if "Mars(" in text.partition("Example:")[2] and hasattr(
                    names.get("opt"), "unregister_ddp"
                ):
                    names["opt"].unregister_ddp()
                for example in doctest.DocTestParser().get_examples(text):
                    exec(example.source, names)


def test_the_version(capsys):
    cli.main(["--version"])
    assert capsys.readouterr().out == f"dist-mars {dist_mars.__version__}\n"
    assert f"## {dist_mars.__version__}\n" in (manual.ROOT / "CHANGELOG.md").read_text()
