"""Mars: the torch.optim.Optimizer. Groups, closures, loss scaling and state dicts."""

import inspect
from collections.abc import Callable
from copy import copy
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, ParamsT

from dist_mars import exact, recipe
from dist_mars.algorithm.preconditioners import is_elementwise
from dist_mars.comm.agreement import check_ranks_agree
from dist_mars.compat import introspection, private
from dist_mars.docstrings import documented
from dist_mars.engine.comm import LOCAL
from dist_mars.engine.step import Scaling, Step
from dist_mars.framework_checks import (
    check_factory_groups,
    check_not_pipelined,
    check_trainer_clip,
)
from dist_mars.groups import Overrides
from dist_mars.groups.param_info import unwrap
from dist_mars.kernels import select
from dist_mars.mesh import save_guard
from dist_mars.mesh.fsdp import FsdpSharding, check_for_fsdp
from dist_mars.mesh.sharding import Sharding
from dist_mars.optimizer_state import OptimizerState
from dist_mars.options import DEFAULTS, LATER_OPTIONS, validate_new_group, with_options
from dist_mars.primitives.upload import capturing
from dist_mars.state_dict import read, write
from dist_mars.state_dict.format import upgraded, without_later_defaults

Closure = Callable[[], Any]
M = TypeVar("M", bound="Mars")


@documented
class Mars(Optimizer):
    """MARS (arXiv 2411.10438), for one process, DDP, ZeroRedundancyOptimizer or FSDP2.

    The defaults and the positional arguments, up to `caution`, are those of timm.optim.Mars.
    for_model gives the tuned recipe instead. Each group may have its own options.

    Args:
        params: parameters, named parameters or groups, as for any torch optimizer.
        {options}

    Example:
        >>> opt = Mars(model.parameters(), lr=3e-3, weight_decay=0.01, max_grad_norm=1.0)
        >>> model(batch).mean().backward()
        >>> opt.step()
        >>> opt.zero_grad()
    """

    @with_options
    def __init__(self, params: ParamsT, *args: Any, **options: Any) -> None:
        given = inspect.signature(Mars).bind(params, *args, **options).arguments
        defaults = validate_new_group(DEFAULTS | given)
        # As in timm, the 1-D betas do not follow a group's or a scheduler's betas.
        defaults["betas_1d"] = defaults["betas_1d"] or defaults["betas"]
        builders = introspection.callers(*introspection.WRAPPERS, *introspection.FACTORIES)
        wrapper = next(filter(builders.__contains__, introspection.WRAPPERS), "")
        self._state = OptimizerState([], {}, Sharding(), wrapper)
        self._state.given = set(given)
        super().__init__(params, defaults)
        if not is_elementwise(defaults["mars_type"]):
            check_factory_groups(builders, self.param_groups, type(self).__name__)

    @classmethod
    def for_model(
        cls: type[M],
        model: nn.Module,
        lr: float | Tensor,
        *,
        mars_type: str = "normuon",
        overrides: Overrides | None = None,
        **options: Any,
    ) -> M:
        """Builds the tuned recipe: `mars_type` for the hidden matrices, and AdamW for the rest.

        It sets weight_decay=0.1, max_grad_norm=1.0, skip_nonfinite=True, clip_threshold=None and,
        where it can, keep_last_grad=False. docs/settings.md has its betas and gamma. An option that
        you give wins, but `gamma` and `weight_decay` skip the tensors to which it gives none.

        Args:
            model: the model, wrapped or not. Under FSDP2, call this after fully_shard.
            lr: the learning rate. Try 0.016 for a small model from scratch.
            mars_type (default 'normuon'): the hidden matrices' rule.
            overrides (default None): options for the parameters that match a pattern, as in
                param_groups. They win over all else.
            options: any of the constructor's; see help(Mars).

        Example:
            >>> opt = Mars.for_model(model, lr=0.016, overrides={"*.bias": {"lr": 1e-3}})
        """
        optimizer = cls(lr=lr, **recipe.arguments(model, mars_type, overrides, options))
        optimizer._state.given = {"lr", *options}
        frozen = {name: p for name, p in unwrap(model).named_parameters() if not p.requires_grad}
        optimizer._state.left_out.update(frozen)
        return optimizer

    def __getstate__(self) -> dict[str, Any]:
        own = {"_part_of_model": bool(self._state.wrapper), "_given": sorted(self._state.given)}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = dict(state)
        groups, entries = own.pop("param_groups"), own.pop("state")
        entries.update(save_guard.unpacked(entries))
        self._state = OptimizerState(groups, entries, Sharding(), own.pop("_part_of_model", False))
        self._state.given = set(own.pop("_given", ()))
        super().__setstate__(own)
        self.defaults = LATER_OPTIONS | self.defaults
        for group in self.param_groups:
            group.update(upgraded(group))

    @property  # type: ignore[override]
    def state(self) -> Any:
        return self._state.entries

    @state.setter
    def state(self, entries: Any) -> None:
        self._state.entries = entries

    @property  # type: ignore[override]
    def param_groups(self) -> list[dict[str, Any]]:
        # This function of DCP's looks up each key of the groups in the checkpoint, where the newer
        # options are stored only if they are set.
        if introspection.is_called_by("_unflatten_optim_state_dict"):
            return list(map(without_later_defaults, self._state.groups))
        return self._state.groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._state.groups = groups

    @property
    def grad_norm(self) -> Tensor | None:
        """The last global gradient norm before clipping, of all that this optimizer steps."""
        return self._state.grad_norm

    @property
    def skipped_steps(self) -> int:
        """How many steps skipped a tensor since this object was made. Waits for a GPU."""
        return int(self._state._skipped)

    @property
    def kernel(self) -> str:
        """The kernel that steps the parameters; several are joined by "+"."""
        settings, names = self._state.settings_without_lr(), set()
        with torch.no_grad():
            for shard, group in self._state.shards(settings):
                o, quantized = settings.groups[group], settings.quantizes_state(shard.param, group)
                names.add(select.choose(shard.like_stepped(), o.foreach, o.fused, quantized).name)
        return "+".join(sorted(names))

    def register_fsdp(self, model: nn.Module, *, compress: bool = False) -> None:
        """Takes over the all-reduce between HSDP's replicas. Call it on every rank.

        Args:
            model: after fully_shard on a mesh of (replicate, shard).
            compress (default False): sends gradients between the replicas in 8 bits, with
                unbiased noise. Call it again to change that.

        Example:
            >>> Mars.for_model(hsdp, lr=0.016).register_fsdp(hsdp, compress=True)
        """
        state, params = self._state, self._state.params()
        with check_ranks_agree(state.process_groups(), "register_fsdp's flags", params) as lines:
            check_for_fsdp(model, params, compress)
            lines.append(f"compress={compress}")
        if isinstance(state.sharding, FsdpSharding):
            state.sharding.close()
        state.set_sharding(FsdpSharding(model, compress, state))

    def summary(self) -> str:
        """Returns a few lines on what this optimizer does, for a log or a bug report.

        They give each group's rule, tensors and weights, the kernel, this rank's bytes of state,
        and the bytes that it sent in the last iteration. ShardedMars adds whether the hook, the
        overlap and compression are on. Only forward shows whether a model lets the gather overlap,
        so look again after a few steps.

        It changes nothing and starts no collective, so one rank may call it alone.

        Example:
            >>> print(Mars.for_model(model, lr=0.016).summary())
        """
        with torch.no_grad():
            return self._state.summary(self.kernel)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler should leave unscaling to us, and call step() after an overflow too.

        Not always, because Lightning refuses to clip for an optimizer that says yes.
        """
        params, fused = self._state.params(), any(group["fused"] for group in self.param_groups)
        if fused or any(param.dtype == torch.float16 for param in params):
            return True
        # torch shares an overflow only among the ranks over which the first gradient is sharded.
        # With mixed placements, some ranks would skip step() while the others wait in it.
        layouts = {
            (param.device_mesh, *(placement.is_replicate() for placement in param.placements))
            for param in params
            if isinstance(param, DTensor)
        }
        return len(layouts) > 1 and bool(introspection.callers(GradScaler))

    @private.not_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients.

        Args:
            set_to_none (default True): False fills them with zeros instead.

        Example:
            >>> opt.zero_grad()
        """
        self._state.sharding.before("zero_grad")
        super().zero_grad(set_to_none)
        self._state.sharding.step_check.after_zero_grad([] if set_to_none else self._state.params())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, such as a layer that was frozen. With ShardedMars, on every rank.

        Args:
            param_group: a dict with "params", named or not, and any options of their own.

        Example:
            >>> opt.add_param_group({"params": torch.nn.Linear(2, 2).parameters(), "lr": 1e-4})
        """
        self._state.sharding.before("add_param_group")
        self._state.consolidated = {}
        named = any("param_names" in group for group in self.param_groups[:1])
        if named and isinstance(param_group, dict):
            param_group.setdefault("param_names", [])  # torch wants names in all groups or none
        super().add_param_group(param_group)
        index, group = len(self.param_groups) - 1, self.param_groups[-1]
        if named and not group["param_names"]:
            group["param_names"] = [f"unnamed.{index}.{i}" for i in range(len(group["params"]))]
        try:
            group.update(validate_new_group(group))
            group.setdefault("format_version", 1)
            settings = self._state.settings_without_lr([self.param_groups[0], group])
            settings.check_splits(group["params"], 1)
            self._state.check(group["params"])
        except ValueError:
            self.param_groups.pop()
            raise

    @private.not_compiled
    def step(self, closure: Closure | None = None) -> Any:
        """Takes one step, and returns what `closure` returns.

        Args:
            closure (default None): runs forward and backward. Only exact=True needs one.

        Example:
            >>> model(batch).mean().backward()
            >>> opt.step()
        """
        state, callers = self._state, self._callers_of_step()
        if introspection.DCP in callers:  # get_state_dict fakes a step, only to have the state made
            state.create_entries()
            return None
        if state.grad_norm is None and (clip := state.groups[0]["max_grad_norm"]) is not None:
            check_trainer_clip(callers, clip)
            default, is_given = self.defaults["max_grad_norm"], "max_grad_norm" in state.given
            # The user did not choose for_model's clip, nor a checkpoint's that replaced their None.
            if (not is_given and clip == default) or (is_given and default is None):
                check_not_pipelined(state.params())
        state.consolidated = {}
        state.sharding.before("step")
        with torch.set_grad_enabled(self.param_groups[0]["differentiable"]):
            if self.param_groups[0]["exact"]:
                return exact.step(state, closure, self.zero_grad, self._scaling())
            loss = None if closure is None else torch.enable_grad()(closure)()
            plan, settings = state.prepare()
            if plan.params:
                device = plan.params[0].device
                if capturing(device) and not all(g["capturable"] for g in self.param_groups):
                    raise RuntimeError("capturing step() in a CUDA graph needs capturable=True")
                (step := state.make_step(plan, settings, self._scaling())).finish(state)
                if GradScaler in callers and step.comm is not LOCAL:
                    self._report_overflow(step, callers[GradScaler]["self"])
                state.skip_limit.count(step)
            state.after_step()
            return loss

    def _callers_of_step(self) -> introspection.Callers:
        """Returns those callers that matter for this step. An ordinary step looks for none."""
        group, wanted = self._state.groups[0], list[str | type]()
        # A fake step has lr=0 and no state. Reading an lr on a GPU would wait for it.
        if group["lr"] == 0 if getattr(group["lr"], "is_cpu", True) else not self.state:
            wanted.append(introspection.DCP)
        if group["max_grad_norm"] is not None and self.grad_norm is None:
            wanted += introspection.TRAINERS
        if hasattr(self, "found_inf"):  # the scaler gives us a copy of its flags, but not itself
            wanted.append(GradScaler)
        return introspection.callers(*wanted) if wanted else {}

    def _report_overflow(self, step: Step, scaler: GradScaler) -> None:
        """Tells the scaler of an overflow in another rank's shard, which it may not have seen."""
        if step.not_skipped is not None:
            for flag in private.overflow_flags(scaler, self):
                flag.copy_(~step.not_skipped.all())

    def _scaling(self) -> Scaling:
        """Returns the two attributes that GradScaler sets for the length of its step."""
        return Scaling(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))

    def state_dict(self) -> dict[str, Any]:
        """Returns the state as torch does, with an entry for every trainable parameter.

        If the state is sharded this is one rank's shard, as DTensors, and after it is pickled
        step() raises. full_state_dict and consolidate_state_dict give all of it.

        Example:
            >>> torch.save(Mars(model.parameters()).state_dict(), "optimizer.pt")
        """
        found = introspection.callers(*introspection.TRANSFERS)
        stored = self._local_state_dict(for_dcp=introspection.DCP in found)
        # torch.distributed.checkpoint needs the same form on every rank.
        if self._state.consolidated and not found:
            stored["state"] = {key: copy(entry) for key, entry in self._state.consolidated.items()}
        return stored

    def shard_state_dict(self) -> dict[str, Any]:
        """Returns this rank's shard, for a file from each rank. It loads on as many ranks.

        Example:
            >>> torch.save(opt.shard_state_dict(), f"optimizer-{rank}.pt")
        """
        stored = self._local_state_dict(for_dcp=False)
        if "state" in stored:  # a hook may have taken it out
            stored["state"] = private.map_tensors(save_guard.unwatched, stored["state"])
        return stored

    def _local_state_dict(self, for_dcp: bool) -> dict[str, Any]:
        """Returns this rank's state dict. First creates missing entries, and drops stale ones."""
        self._state.sharding.before("state_dict")
        self._state.create_entries()
        self._state.is_aliased, params = True, self._state.params()
        for param in set(self.state) - set(params):
            if isinstance(param, Tensor):  # replaced in its group, as accelerate does for FSDP2
                del self.state[param]
        for param in params if self._state.process_groups() else ():
            # An earlier call may have made a frozen parameter's entry on this rank alone.
            is_frozen = not param.requires_grad and param.grad is None
            if is_frozen and param in self.state and not self.state[param].get("step", 0):
                del self.state[param]
        stored = super().state_dict()
        if "state" in stored:
            stored["state"] = write.write_entries(stored["state"], for_dcp)
        if "param_groups" in stored:
            stored["param_groups"] = [write.write_group(g, for_dcp) for g in stored["param_groups"]]
        return stored

    def full_state_dict(self, to: int | None = None) -> dict[str, Any]:
        """Gathers a state dict of full CPU tensors, one at a time. Call it on every rank.

        Args:
            to (default None): if given, only that global rank keeps the tensors, and the others
                get an empty dict.

        Example:
            >>> if whole := opt.full_state_dict(to=0):
            ...     torch.save(whole, "optimizer.pt")
        """
        self._state.check_last_step()
        self._state.reshard()
        keep = to is None or not dist.is_initialized() or dist.get_rank() == to
        return write.gather_state(self._local_state_dict(for_dcp=False), keep)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads state and options. After an error, nothing has changed.

        Call it on every rank, or the next step raises unless the ranks' step counts still agree.

        Args:
            state_dict: ours, timm's, ZeRO's, or that of torch's Adam, AdamW, Adamax or Muon. If
                both sides name their parameters, the groups may differ.

        Example:
            >>> opt.load_state_dict(opt.full_state_dict())
        """
        stored = state_dict.copy()
        before, after = private.load_hooks(self)
        for hook in before:
            stored = hook(self, stored) or stored

        state = self._state
        if "state" in stored:
            stored["state"] = save_guard.unpacked(stored["state"])
        # Only shards that may move need the other ranks. Else the next step compares the ranks.
        shard = next((v for v in private.leaves(stored.get("state")) if type(v) is DTensor), None)
        may_move = shard is not None and state.sharding.may_reshard(
            shard, read.changes_quantization(stored, state.groups)
        )
        process_groups = state.process_groups() if may_move else []
        with check_ranks_agree(process_groups, "the state", state.params()) as lines:
            groups, entries = read.read_state_dict(
                stored, state.groups, self.state, state.settings_without_lr, state.sharding.shard_of
            )
            lines += read.describe(groups, entries) if process_groups else ()
        state.sharding.before("load_state_dict")
        state.sharding.step_check.has_loaded = True
        state.load(groups, entries)
        for hook in after:
            hook(self)
