"""The one owner of an optimizer's groups and state. Mars and DDP's hook share it."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dist_mars.algorithm.state import QUANTIZED_DTYPES
from dist_mars.compat import private
from dist_mars.engine import summary
from dist_mars.engine.comm import LOCAL
from dist_mars.engine.plan import Entries, StepPlan
from dist_mars.engine.settings import Settings
from dist_mars.engine.shard import Shard
from dist_mars.engine.skip_limit import SkipLimit
from dist_mars.engine.step import Scaling, Step
from dist_mars.mesh import ddp_modules, save_guard
from dist_mars.mesh.comm import MeshStepComm
from dist_mars.mesh.sharding import Sharding
from dist_mars.options import as_floats, check_no_global_options, read_options
from dist_mars.primitives.upload import check_not_capturing
from dist_mars.state_dict import convert

# These concern a step as a whole, so all groups must agree on them.
STEP_OPTIONS = ("max_grad_norm", "exact", "differentiable")
UNFROZEN = (
    "{!r} was frozen when for_model was called, so it is in no group, and would never train. Add "
    "it with add_param_group. Under DDP, also wrap the model in a new DistributedDataParallel, and "
    "call register_ddp again if you use it."
)
LOCAL_PARAMETER = (
    "DDP ignores {!r}, so the ranks' gradient norms differ, and clipping by them would let the "
    "shared weights drift apart. Pass max_grad_norm=None, and clip by a norm that all ranks share."
)


class OptimizerState:
    """Holds `param_groups` as `groups`, `state` as `entries`, and the plan for stepping them."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        entries: Entries,
        sharding: Sharding,
        wrapper: str | bool,
    ) -> None:
        self.groups, self.entries, self.sharding = groups, entries, sharding
        self.wrapper = wrapper  # the one of torch's that gave us a part of the model, if any
        self.given: set[str] = set()  # the options that the user chose and did not leave to us
        self.plan: StepPlan | None = None
        self.skip_limit = SkipLimit()
        self.left_out = weakref.WeakValueDictionary[str, Tensor]()  # by for_model, as frozen
        self._unaveraged: str | None = None  # a parameter that DDP ignores
        self.consolidated: dict[Any, Any] = {}  # full tensors, until the state next changes
        self.is_aliased = False  # by a state dict, which an asynchronous save may be reading
        self.grad_norm: Tensor | None = None
        self._skipped = torch.zeros((), dtype=torch.int64, device="cpu")
        self._had_matrices = any(param.ndim > 1 for param in self.params())

    def params(self) -> list[Tensor]:
        return [param for group in self.groups for param in group["params"]]

    def process_groups(self) -> list[dist.ProcessGroup]:
        return self.sharding.process_groups(self.params())

    def shards(self, settings: Settings) -> Iterator[tuple[Shard, int]]:
        """Yields each parameter's shard, with its group's index."""
        for index, group in enumerate(self.groups):
            for param in group["params"]:
                yield self.sharding.shard_of(param, settings.quantizes_state(param, index)), index

    def settings(self, groups: Sequence[dict[str, Any]] = ()) -> Settings:
        """Reads and checks the options of `groups`: by default, the optimizer's."""
        groups = groups or self.groups
        for name in STEP_OPTIONS:
            values = {as_floats({name: group[name]})[name] for group in groups}
            if len(values) > 1:
                raise ValueError(f"{name} must be the same in every group, but it is {values}")
        if self.wrapper:
            check_no_global_options(groups[0])
        options = [read_options(group) for group in groups]
        if groups[0]["differentiable"]:
            options = [o._replace(foreach=False) for o in options]
        return Settings(options, groups[0]["exact"])

    def settings_without_lr(self, groups: Sequence[dict[str, Any]] = ()) -> Settings:
        """Returns the settings for what takes no step, and so must not fail on a bad `lr`."""
        return self.settings([group | {"lr": 0.0} for group in groups or self.groups])

    def check(self, params: Sequence[Tensor]) -> None:
        """Raises ValueError for parameters that cannot be stepped."""
        self.sharding.check(params, self.groups[0]["differentiable"])
        if len(set(map(id, params))) != len(params):
            raise ValueError("a parameter appears twice in one group; list a tied one once")
        self._had_matrices |= any(param.ndim > 1 for param in params)
        # A wrapper may also put flat buffers of its own into the groups, later.
        swapped = self._had_matrices and any(not isinstance(p, nn.Parameter) for p in params)
        if any(map(private.is_flattened, params)) or (
            swapped and all(param.ndim == 1 for param in self.params())
        ):
            raise ValueError(
                "a wrapper, such as FSDP1 or DeepSpeed, has flattened the parameters, which would "
                "silently turn MARS into AdamW. Use ShardedMars under DDP, or Mars under FSDP2: "
                "torch.distributed.fsdp.fully_shard."
            )

    def prepare(self) -> tuple[StepPlan, Settings]:
        """Returns a valid plan, which is made anew if need be, and the present settings."""
        self.sharding.traffic.start_iteration()
        settings, params = self.settings(), self.params()
        positions = self.sharding.positions_to_step(params, self.entries)
        # A plan that was made without autograd holds detached tensors.
        plan = None if torch.is_grad_enabled() else self.plan
        if plan and plan.is_valid(params, positions, self.entries, settings):
            return plan, settings
        self.check(params)
        self._unaveraged = ddp_modules.find_ignored([params[i] for i in positions])
        del plan
        self.drop_plan()  # frees the old buffers before new ones are made
        self.reshard()
        everything = list(self.shards(settings))
        groups = [everything[i][1] for i in positions]
        for i in positions:
            shard, group = everything[i]
            check_not_capturing(shard.param.device)
            convert.convert_in_place(self.entries, shard, settings.buffers(shard, group), i)
        shards = self.sharding.bind([everything[i][0] for i in positions], self.entries)
        is_distributed = any(shard.is_distributed for shard in shards)
        comm = MeshStepComm(shards, self.sharding.traffic) if is_distributed else LOCAL
        self.plan = StepPlan(positions, groups, shards, self.entries, settings, comm, self._expire)
        return self.plan, settings

    def make_step(self, plan: StepPlan, settings: Settings, scaling: Scaling) -> Step:
        if self._unaveraged and settings.max_grad_norm is not None:
            raise ValueError(LOCAL_PARAMETER.format(self._unaveraged))
        error = save_guard.take_error() if plan.comm is not LOCAL else None
        error, device = error or self._find_unfrozen(), plan.params[0].device
        scaling = Scaling(*(None if t is None else t.to(device).reshape(()) for t in scaling))
        return self.sharding.make_step(plan, settings, scaling, error)

    def _find_unfrozen(self) -> str | None:
        """Returns an error if a tensor that for_model left out has begun to get gradients."""
        found = {p: n for n, p in self.left_out.items() if p.requires_grad and p.grad is not None}
        for param in self.params() if found else ():
            if param in found:
                del self.left_out[found.pop(param)]
        return UNFROZEN.format(next(iter(found.values()))) if found else None

    def after_step(self) -> None:
        self.sharding.after_step(self.entries)
        self.skip_limit.check()

    def check_last_step(self) -> None:
        """Raises if GPU ranks disagreed in the last step. Call it on every rank."""
        if self.plan:
            self.sharding.step_check.read(self.process_groups(), self.plan)

    def set_sharding(self, sharding: Sharding) -> None:
        self.drop_plan()
        sharding.step_check, self.sharding = self.sharding.step_check, sharding
        self.reshard()

    def drop_plan(self) -> None:
        self.sharding.unbind()
        self.plan = None

    def _expire(self, plan: StepPlan) -> None:
        if plan is self.plan:
            self.drop_plan()

    def load(self, groups: list[dict[str, Any]], entries: Entries) -> None:
        """Takes over what was read from a state dict. The live groups are updated in place."""
        self.drop_plan()
        self.entries, self.consolidated = defaultdict(dict, entries), {}
        filled: dict[Tensor, float] = {}
        for live, group in zip(self.groups, groups):
            # A tensor lr is kept, since a CUDA graph may read it. Several groups may share one.
            if isinstance(lr := live["lr"], Tensor) and not lr.requires_grad:
                value = float(group["lr"])
                with torch.inference_mode(False):
                    own = lr if filled.setdefault(lr, value) == value else lr.clone()
                group["lr"] = own.fill_(value)
            live.update(group)
        del self.groups[len(groups) :]
        self.groups += groups[len(self.groups) :]
        self.reshard()

    @torch.inference_mode(False)
    @torch.no_grad()
    def reshard(self) -> None:
        """Moves state that is sharded otherwise than its parameter. Call it on every rank."""
        settings = self.settings_without_lr()
        for shard, group in self.shards(settings):
            if convert.is_sharded_differently(entry := self.entries.get(shard.param, {}), shard):
                full = {key: shard.gather(value) for key, value in entry.items()}
                buffers = settings.buffers(shard, group)
                self.entries[shard.param] = convert.convert_entry(full, shard, buffers)

    def create_entries(self) -> None:
        """Creates the state of every trainable parameter. One rank may do that alone."""
        settings = self.settings_without_lr()
        with torch.inference_mode(False), torch.no_grad():
            for i, (shard, group) in enumerate(self.shards(settings)):
                param, entry = shard.param, self.entries.get(shard.param, {})
                if convert.is_sharded_differently(entry, shard):
                    is_quantized = not QUANTIZED_DTYPES.keys().isdisjoint(entry)
                    if is_quantized != settings.quantizes_state(param, group):
                        raise RuntimeError(
                            "state_dtype has changed, and the ranks must trade state for that. "
                            "Take a step before you ask for the state."
                        )
                elif param.requires_grad or param.grad is not None or entry:
                    convert.convert_in_place(self.entries, shard, settings.buffers(shard, group), i)

    def summary(self, kernel: str) -> str:
        settings, lines = self.settings_without_lr(), {}
        shards = list(self.shards(settings))
        for index, group in enumerate(self.groups):
            own, names = [s for s, i in shards if i == index], group.get("param_names", ())
            names = names if len(names) == len(own) else ()  # ZeRO splits only the tensors
            lines[f"group {index}"] = summary.group_text(settings, index, own, names)
        trained = [(shard, index) for shard, index in shards if shard.param.requires_grad]
        lines |= {"kernel": kernel, "state": summary.state_text(settings, trained)}
        return summary.table(lines | self.sharding.summary([shard for shard, _ in trained]))
