"""Mars: the torch.optim.Optimizer. Groups, closures, loss scaling and state dicts."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from dist_mars import exact, recipe
from dist_mars.comm.agreement import together
from dist_mars.compat import introspection, private
from dist_mars.docstrings import documented
from dist_mars.engine.comm import ALONE
from dist_mars.engine.plan import Cache
from dist_mars.engine.settings import Settings
from dist_mars.engine.step import Scaling, Step
from dist_mars.groups import Overrides
from dist_mars.kernels import select
from dist_mars.options import DEFAULTS, LATER_OPTIONS, checked_as_new, with_options
from dist_mars.primitives.upload import capturing
from dist_mars.roster import Roster
from dist_mars.state_dict import read, write
from dist_mars.state_dict.format import drop_later_defaults, upgraded
from dist_mars.state_dict.write import ShardOfState

Closure = Callable[[], Any]
M = TypeVar("M", bound="Mars")


def _in_roster(name: str) -> Any:
    """Wrappers assign to an optimizer's state and groups, and the hook must see that too."""
    return property(
        lambda self: getattr(self._roster, name),
        lambda self, value: setattr(self._roster, name, value),
    )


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

    state, param_groups = _in_roster("state"), _in_roster("groups")

    @with_options
    def __init__(self, params: ParamsT, *args: Any, **options: Any) -> None:
        given = inspect.signature(Mars).bind(params, *args, **options).arguments
        defaults = checked_as_new(DEFAULTS | given)
        # As in timm, the 1-D betas do not follow a group's or a scheduler's betas.
        defaults["betas_1d"] = defaults["betas_1d"] or defaults["betas"]
        self._start([], {}, introspection.given_part_of_model())
        super().__init__(params, defaults)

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
        """The tuned recipe: `mars_type` for the hidden matrices, and AdamW for the rest.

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
        return cls(lr=lr, **recipe.arguments(model, mars_type, overrides, options))

    def _start(self, groups: list[dict[str, Any]], state: Any, part_of_model: bool) -> None:
        self._roster = Roster(groups, state, part_of_model)

    def __getstate__(self) -> dict[str, Any]:
        own: dict[str, Any] = {"_part_of_model": self._roster.part_of_model}
        if self._roster.process_groups():
            own["state"] = defaultdict(dict, self._roster.saves.watched(self.state))
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = dict(state)
        self._start(own.pop("param_groups"), own.pop("state"), own.pop("_part_of_model", False))
        super().__setstate__(own)
        self.defaults = LATER_OPTIONS | self.defaults
        self.state.update({k: dict(v) for k, v in self.state.items() if type(v) is ShardOfState})
        for group in self.param_groups:
            group.update(upgraded(group))

    def _enter(self, method: str) -> None:
        """Raises if this is the wrong moment to call that method."""

    def _complete_groups(self) -> None:
        for group in self.param_groups:
            for name, default in LATER_OPTIONS.items():
                group.setdefault(name, default)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last global gradient norm before clipping, of all that this optimizer steps."""
        return self._roster.grad_norm

    @property
    def skipped_steps(self) -> int:
        """How many steps skipped a tensor since this object was made. Waits for a GPU."""
        return int(self._roster._skipped)

    @property
    def kernel(self) -> str:
        """The kernel that steps the parameters; several are joined by "+"."""
        settings, names = self._roster.structure(self.param_groups), set()
        with torch.no_grad():
            for shard, group in self._roster.shards(settings):
                o, coded = settings.groups[group], settings.quantizes_state(shard.param, group)
                names.add(select.choose(shard.weight, o.foreach, o.fused, coded).name)
        return "+".join(sorted(names))

    def summary(self) -> str:
        """A few lines on what this optimizer does, for a log or a bug report.

        They give each group's rule, tensors and weights, the kernel, this rank's bytes of state,
        and the bytes that it sends in an iteration, as the mean over the ranks. ShardedMars adds
        whether the hook, the overlap and compression are on. Only forward shows whether a model
        lets the gather overlap, so look again after a few steps.

        It changes nothing and starts no collective, so one rank may call it alone.

        Example:
            >>> print(Mars.for_model(model, lr=0.016).summary())
        """
        with torch.no_grad():
            return self._roster.summary(self.kernel)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Asks GradScaler to leave unscaling to us: where it cannot do it, and, as in torch, fused.

        Not always, because Lightning refuses to clip for an optimizer that says yes.
        """
        fused = any(group["fused"] for group in self.param_groups)
        fp16 = any(param.dtype == torch.float16 for param in self._roster.params())
        return fused or fp16

    @private.not_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients.

        Args:
            set_to_none (default True): False fills them with zeros instead.

        Example:
            >>> opt.zero_grad()
        """
        self._enter("zero_grad")
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, such as a layer that was frozen. With ShardedMars, on every rank.

        Args:
            param_group: a dict with "params", named or not, and any options of their own.

        Example:
            >>> opt.add_param_group({"params": torch.nn.Linear(2, 2).parameters(), "lr": 1e-4})
        """
        self._enter("add_param_group")
        named = any("param_names" in group for group in self.param_groups[:1])
        if named and isinstance(param_group, dict):
            param_group.setdefault("param_names", [])  # torch wants names in all groups or none
        super().add_param_group(param_group)
        index, group = len(self.param_groups) - 1, self.param_groups[-1]
        if named and not group["param_names"]:
            group["param_names"] = [f"unnamed.{index}.{i}" for i in range(len(group["params"]))]
        try:
            group.update(checked_as_new(group))
            group.setdefault("format_version", 1)
            self._roster.structure([self.param_groups[0], group]).check_splits(group["params"], 1)
            self._roster.check(group["params"])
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
        if self._is_checkpoint_probe():
            self._create_state()
            return None
        self._enter("step")
        self._complete_groups()
        with torch.set_grad_enabled(self.param_groups[0]["differentiable"]):
            if self.param_groups[0]["exact"]:
                return self._step_exact(closure)
            loss = None if closure is None else self._evaluate(closure)
            self._update()
            return loss

    def _is_checkpoint_probe(self) -> bool:
        """torch.distributed.checkpoint steps once with a rate of 0, only to see the state."""
        lr = self.param_groups[0]["lr"]
        return (isinstance(lr, Tensor) or lr == 0) and introspection.in_checkpoint_helper()

    def _evaluate(self, closure: Closure) -> Any:
        with torch.enable_grad():
            return closure()

    def _update(self) -> None:
        cache, settings = self._roster.prepare()
        if not cache.params:
            return
        device = cache.params[0].device
        if capturing(device) and not all(group["capturable"] for group in self.param_groups):
            raise RuntimeError("capturing step() in a CUDA graph needs capturable=True")
        step = self._next_step(cache, settings, self._scaling(cache))
        step.finish(self._roster)
        if step.scaling.overflow is not None and step.kept is not None:
            introspection.report_overflow(self, ~step.kept.all())
        self._roster.publish_weights()

    def _step_exact(self, closure: Closure | None) -> Any:
        if closure is None:
            raise ValueError(
                "exact=True needs step(closure), with a closure that runs forward and backward: "
                "it evaluates the batch at the previous weights too"
            )
        exact.refuse_accumulation(closure)
        roster = self._roster
        if any(p.requires_grad and not self.state.get(p) for p in roster.params()):
            roster.create_state()
        cache, _ = roster.prepare()
        if not cache.params:
            return self._evaluate(closure)
        roster.fetch_weights()
        fsdp_modules = [] if cache.comm is ALONE else private.fsdp2_modules()
        with exact.at_previous_weights(
            cache, partial(roster.publish_weights, exactly=True), fsdp_modules
        ):
            self.zero_grad()
            self._evaluate(closure)
        cache, settings = roster.prepare()
        kernels = exact.with_last_grads(self._next_step(cache, settings, self._scaling(cache)))
        self.zero_grad()
        loss = self._evaluate(closure)
        step = self._next_step(cache, roster.settings(roster.groups), self._scaling(cache))
        step.kernels = kernels
        exact.finish(step, roster)
        roster.publish_weights()
        return loss

    def _next_step(self, cache: Cache, settings: Settings, scaling: Scaling) -> Step:
        if problem := self._roster.saves.problem():
            raise RuntimeError(problem)
        return self._roster.step_on_grads(cache, settings, scaling)

    def _scaling(self, cache: Cache) -> Scaling:
        """GradScaler sets these two for the length of its step."""
        given = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        device = cache.params[0].device
        return Scaling(*(None if t is None else t.to(device).reshape(()) for t in given))

    def _create_state(self) -> None:
        self._roster.create_state()
        if introspection.in_checkpoint_helper():
            # With flatten_optimizer_state_dict, it demands the keys of the live groups.
            for live in self.param_groups:
                drop_later_defaults(live)

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with an entry for every trainable parameter, stepped yet or not.

        If the state is sharded this is one rank's part, and after it is pickled step() raises.
        full_state_dict gives the whole.

        Example:
            >>> torch.save(Mars(model.parameters()).state_dict(), "optimizer.pt")
        """
        stored = self.shard_state_dict()
        if "state" in stored:  # a hook may have taken it out
            stored["state"] = self._roster.saves.watched(stored["state"])
        return stored

    def shard_state_dict(self) -> dict[str, Any]:
        """This rank's part of the state, for a file from each rank. It loads on as many ranks.

        Example:
            >>> torch.save(opt.shard_state_dict(), f"optimizer-{rank}.pt")
        """
        self._enter("state_dict")
        self._create_state()
        for param in set(self.state) - set(self._roster.params()):
            if isinstance(param, Tensor):  # replaced in its group, as accelerate does for FSDP2
                del self.state[param]
        if self._roster.process_groups():
            # An earlier look may have made these on this rank alone.
            for param in [
                p for p in self._roster.params() if not p.requires_grad and p.grad is None
            ]:
                if param in self.state and not self.state[param].get("step", 0):
                    del self.state[param]
        stored = super().state_dict()
        if "state" in stored:
            stored["state"] = write.written(stored["state"])
        for group in stored.get("param_groups", ()):
            write.write_group(group)
        return stored

    def full_state_dict(self, to: int | None = None) -> dict[str, Any]:
        """A state dict of whole CPU tensors, gathered one at a time. Call it on every rank.

        Args:
            to (default None): if given, only that global rank keeps the tensors, and the others
                get an empty dict.

        Example:
            >>> if whole := opt.full_state_dict(to=0):
            ...     torch.save(whole, "optimizer.pt")
        """
        keep = to is None or not dist.is_initialized() or dist.get_rank() == to
        stored = write.gathered(self.shard_state_dict(), keep)
        return stored if keep else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads state and options. On an error, on any rank, nothing changes.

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

        roster = self._roster

        def load() -> tuple[list[dict[str, Any]], dict[Any, Any]]:
            live, theirs = read.arranged(roster.groups, stored)
            groups = read.merged_groups(live, theirs)
            settings = roster.structure(groups)
            return groups, read.loaded_state(groups, theirs, settings, roster.shard_of, self.state)

        with torch.inference_mode(False), torch.no_grad():
            groups, state = together(
                roster.process_groups(), load, read.describe, "the state", roster.params()
            )
        self._enter("load_state_dict")
        roster.drop_cache()
        self.state = defaultdict(dict, state)
        for live, group in zip(self.param_groups, groups):
            if isinstance(live["lr"], Tensor) and not live["lr"].requires_grad:
                group["lr"] = live["lr"].fill_(float(group["lr"]))  # a CUDA graph may read it
            live.update(group)
        del self.param_groups[len(groups) :]
        self.param_groups += groups[len(self.param_groups) :]
        self._complete_groups()
        with torch.inference_mode(False), torch.no_grad():
            roster.recut_state(roster.structure(roster.groups))
        for hook in after:
            hook(self)
