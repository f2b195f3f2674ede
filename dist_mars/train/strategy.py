"""Distributes a model and its optimizer over the ranks, in the way that `strategy` names."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from dist_mars import Mars, ShardedMars
from dist_mars.train.errors import TrainError
from dist_mars.train.models.build import Blueprint, compile_and_checkpoint, untied_blocks
from dist_mars.train.models.costs import flops_per_token, peak_flops
from dist_mars.train.models.weights import allocate
from dist_mars.train.settings.optimizers import Group, OptimizerPlan, low_precision, plan_optimizers
from dist_mars.train.settings.schema import Config
from dist_mars.train.world import World


class Strategy:
    """A distributed model and its optimizers. Train `wrapped`; `model` has the plain names."""

    def __init__(self, cfg: Config, blueprint: Blueprint, world: World) -> None:
        self._cfg, self.name = cfg, cfg.strategy.name
        self.model = model = blueprint.model
        for key in ("replicas", "shard_size"):
            if world.size % (size := getattr(cfg.strategy, key) or 1):
                raise TrainError(f"strategy.{key}={size} must divide the {world.size} ranks")
        if self.name == "fsdp2":
            _shard_model(model, cfg, world)
        allocate(model, "cpu" if cfg.strategy.cpu_offload else world.device)
        if self.name != "fsdp2":
            model.to(world.device)
        blueprint.initialize(world.device)
        # The tokens per second at which the GPUs would be at their peak. None if they differ.
        self.peak_speed = None
        peak, *others = set(world.gather(peak_flops(world.device)))
        if peak and not others and (flops := flops_per_token(model, cfg, world.device)):
            self.peak_speed = world.size * peak / flops
        model.train()
        compile_and_checkpoint(model, cfg)
        self.wrapped: Any = model
        if self.name != "fsdp2":
            self.wrapped = DistributedDataParallel(
                model,
                gradient_as_bucket_view=True,
                find_unused_parameters=cfg.model.find_unused_parameters,
            )

    def build_optimizers(self, groups: list[Group]) -> None:
        """Builds the optimizers from new or stored groups. Call it once."""
        cfg, self.groups = self._cfg, groups
        self.optimizers = list(map(self._build, plan_optimizers(cfg.optimizer, self.model, groups)))
        # Those that hold this rank's state, without ZeRO's wrapper.
        self.local_optimizers: list[Any] = [getattr(o, "optim", o) for o in self.optimizers]
        # MARS clips and skips inside its step, unless ZeRO shows it only some of the tensors.
        first = self.optimizers[0]
        self.mars = first if isinstance(first, (Mars, ShardedMars)) else None
        for optimizer in self.local_optimizers:
            if isinstance(optimizer, Mars):
                optimizer._state.skip_limit.limit = 0  # the trainer has its own
        try:
            self._register_hook(first)
        except ValueError as error:  # such as a shard_size that does not suit the nodes
            raise TrainError(f"strategy={self.name}: {error}") from None

    def _register_hook(self, first: Optimizer) -> None:
        cfg = self._cfg
        if isinstance(first, ShardedMars) and self.name != "sharded":
            first.register_ddp(
                self.wrapped,
                step_in_backward=self.name == "sharded_backward",
                reduce_dtype=low_precision(cfg.strategy.reduce_dtype),
                shard_grads=cfg.strategy.shard_grads,
                overlap_gather=cfg.strategy.overlap_gather,
                compress=cfg.strategy.compress,
                shard_size=cfg.strategy.shard_size,
            )
        elif self.mars and cfg.strategy.replicas > 1:
            self.mars.register_fsdp(self.model, compress=cfg.strategy.compress)

    def accumulating(self, more_to_come: bool) -> AbstractContextManager:
        if self.name == "fsdp2":  # it still reduce-scatters, or each rank would keep full gradients
            self.wrapped.set_requires_all_reduce(not more_to_come)
        return self.wrapped.no_sync() if more_to_come and self.name != "fsdp2" else nullcontext()

    def _build(self, plan: OptimizerPlan) -> Optimizer:
        if self.name != "zero":  # ZeRO partitions a group's tensors, but not their names
            names = {p: name for name, p in self.model.named_parameters()}
            groups = [g | {"param_names": [names[p] for p in g["params"]]} for g in plan.groups]
            cls = ShardedMars if self.name.startswith("sharded") else plan.cls
            return cls(groups, **plan.options)
        with warnings.catch_warnings():  # the import scripts torch's own optimizers, and says so
            warnings.simplefilter("ignore")
            from torch.distributed.optim import ZeroRedundancyOptimizer
        options = {key: value for key, value in plan.options.items() if key != "max_grad_norm"}
        return ZeroRedundancyOptimizer(plan.groups, plan.cls, **options)


def _shard_model(model: nn.Module, cfg: Config, world: World) -> None:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    replicas, param_dtype = cfg.strategy.replicas, low_precision(cfg.strategy.param_dtype)
    sizes = {"replica": replicas} if replicas > 1 else {}
    sizes["shard"] = world.size // replicas
    # Without a reduce_dtype, FSDP2 would reduce in param_dtype.
    reduce_dtype = low_precision(cfg.strategy.reduce_dtype) or torch.float32
    options: dict[str, Any] = {
        "mesh": init_device_mesh(world.device.type, (*sizes.values(),), mesh_dim_names=(*sizes,)),
        "mp_policy": MixedPrecisionPolicy(param_dtype, reduce_dtype),
        # Otherwise the root would stay gathered after validation, which has no backward.
        "reshard_after_forward": True,
    }
    if cfg.strategy.cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")
    try:
        for module in (*untied_blocks(model), model):
            fully_shard(module, **options)
    except ValueError as error:
        raise TrainError(f"strategy=fsdp2 cannot shard this model: {error}") from None
