"""An optimizer's groups and state, and the cache that fits them. Mars and DDP's hook share it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dist_mars.algorithm.preconditioners import is_elementwise
from dist_mars.algorithm.state import QUANTIZED_DTYPES
from dist_mars.compat import private
from dist_mars.engine import summary
from dist_mars.engine.comm import ALONE
from dist_mars.engine.plan import Cache, State
from dist_mars.engine.settings import Settings
from dist_mars.engine.shard import Shard
from dist_mars.engine.step import Scaling, Step
from dist_mars.kernels.dispatch import SPARSE
from dist_mars.mesh.comm import comm_of
from dist_mars.mesh.shard import DTensorShard
from dist_mars.mesh.traffic import matrix_bytes
from dist_mars.options import as_floats, read_options, refuse_for_part_of_model
from dist_mars.primitives.upload import refuse_set_up_under_capture
from dist_mars.state_dict.convert import conform, conformed, is_cut_otherwise, on_mesh_of
from dist_mars.state_dict.write import Saves, gathered

# These concern a step as a whole, so all groups must agree on them.
WHOLE_STEP_OPTIONS = ("max_grad_norm", "exact", "differentiable")


class Roster:
    """Steps the parameters where they lie: whole, or as DTensor has sharded them."""

    def __init__(self, groups: list[dict[str, Any]], state: State, part_of_model: bool) -> None:
        self.groups, self.state, self.part_of_model = groups, state, part_of_model
        self.cache: Cache | None = None
        self.saves = Saves()
        self._had_matrices = any(param.ndim > 1 for param in self.params())
        self.grad_norm: Tensor | None = None
        self._skipped = torch.zeros((), dtype=torch.int64, device="cpu")

    def params(self) -> list[Tensor]:
        return [param for group in self.groups for param in group["params"]]

    def shards(self, settings: Settings) -> Iterator[tuple[Shard, int]]:
        """Each parameter's, with its group's index."""
        for index, group in enumerate(self.groups):
            for param in group["params"]:
                yield self.shard_of(param, settings.quantizes_state(param, index)), index

    def settings(self, groups: Sequence[dict[str, Any]]) -> Settings:
        for name in WHOLE_STEP_OPTIONS:
            values = {as_floats({name: group[name]})[name] for group in groups}
            if len(values) > 1:
                raise ValueError(f"{name} must be the same in every group, but it is {values}")
        if self.part_of_model:
            refuse_for_part_of_model(groups[0])
        options = [read_options(group) for group in groups]
        if groups[0]["differentiable"]:
            options = [o._replace(foreach=False) for o in options]
        return Settings(options, groups[0]["exact"])

    def structure(self, groups: Sequence[dict[str, Any]]) -> Settings:
        """The settings for what takes no step, and so must not depend on the rate."""
        return self.settings([group | {"lr": 0.0} for group in groups])

    def prepare(self) -> tuple[Cache, Settings]:
        """The present options, and a cache that fits them, the parameters and the state."""
        settings, params = self.settings(self.groups), self.params()
        members = self.members(params)
        # A cache made without autograd holds detached tensors.
        cache = None if torch.is_grad_enabled() else self.cache
        if cache and cache.fits(params, members, self.state, settings):
            return cache, settings
        self.check(params)
        del cache
        self.drop_cache()  # frees the old buffers before new ones are made
        indices = [i for i, group in enumerate(self.groups) for _ in group["params"]]
        params, groups = [params[i] for i in members], [indices[i] for i in members]
        shards = self.lay_out(params, list(map(settings.quantizes_state, params, groups)))
        self.recut_state(settings)
        for position, group, shard in zip(members, groups, shards):
            refuse_set_up_under_capture(shard.param.device)
            conform(self.state, shard, settings.buffers(shard, group), position)
        self.cache = cache = Cache(members, groups, shards, self.state, settings, comm_of(shards))
        cache.when_stale(self._on_stale)
        return cache, settings

    def _on_stale(self, cache: Cache) -> None:
        if cache is self.cache:
            self.drop_cache()

    def recut_state(self, settings: Settings) -> None:
        """Collective, where a tensor's state is cut otherwise than its shard."""
        for shard, group in self.shards(settings):
            if is_cut_otherwise(entry := self.state.get(shard.param, {}), shard):
                whole = gathered(on_mesh_of(shard, entry), keep=True)
                self.state[shard.param] = conformed(whole, shard, settings.buffers(shard, group))

    def create_state(self) -> None:
        """Starts no collective, so one rank may do it alone."""
        settings = self.structure(self.groups)
        with torch.inference_mode(False), torch.no_grad():
            for i, (shard, group) in enumerate(self.shards(settings)):
                entry = self.state.get(shard.param, {})
                if is_cut_otherwise(entry, shard):
                    if any(key in QUANTIZED_DTYPES for key in entry) != settings.quantizes_state(
                        shard.param, group
                    ):
                        raise RuntimeError(
                            "state_dtype has changed, and the ranks must trade state for that. "
                            "Take a step before you ask for the state."
                        )
                    entry.update(on_mesh_of(shard, entry))
                elif shard.param.requires_grad or shard.param.grad is not None or entry:
                    conform(self.state, shard, settings.buffers(shard, group), i)

    def summary(self, kernel: str) -> str:
        settings, lines = self.structure(self.groups), {}
        shards = list(self.shards(settings))
        for index, group in enumerate(self.groups):
            own, names = [s for s, i in shards if i == index], group.get("param_names", ())
            names = names if len(names) == len(own) else ()  # ZeRO deals out only the tensors
            lines[f"group {index}"] = summary.group_text(settings, index, own, names)
        trained = [(shard, index) for shard, index in shards if shard.param.requires_grad]
        lines |= {"kernel": kernel, "state": summary.state_text(settings, trained)}
        matrices = sum(
            matrix_bytes(settings.preconditioners[index], shard)
            for shard, index in trained
            if not is_elementwise(settings.rules[settings.rule_index(shard.param, index)].kind)
        )
        return summary.table(lines | self.traffic([shard for shard, _ in trained], matrices))

    # From here on, what depends on how the parameters are spread.

    def process_groups(self) -> list[dist.ProcessGroup]:
        """Those that the state is spread over."""
        meshes = [param.device_mesh for param in self.params() if isinstance(param, DTensor)]
        return list({group: None for mesh in meshes for group in mesh.get_all_groups()})

    def check(self, params: Sequence[Tensor]) -> None:
        """Raises ValueError for parameters that cannot be stepped this way."""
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
        if self.groups[0]["differentiable"] and any(isinstance(p, DTensor) for p in params):
            raise ValueError("differentiable=True needs plain parameters, not DTensors")

    def members(self, params: Sequence[Tensor]) -> list[int]:
        """The positions that get a row in the table of sums: the same on ranks that share it."""
        # A plain one keeps its row once it has state, so that the cache outlasts a None gradient.
        return [
            i
            for i, p in enumerate(params)
            if p.grad is not None
            or (p.requires_grad if isinstance(p, DTensor) else self.state.get(p))
        ]

    def shard_of(self, param: Tensor, coded: bool) -> Shard:
        """`coded` asks for a cut that spares the blocks of 8-bit state, where there is a choice."""
        return DTensorShard.of(param) if isinstance(param, DTensor) else Shard(param, param)

    def lay_out(self, params: Sequence[Tensor], coded: Sequence[bool]) -> Sequence[Shard]:
        """The shards to step from now on."""
        return list(map(self.shard_of, params, coded))

    def drop_cache(self) -> None:
        self.cache = None

    def step_on_grads(self, cache: Cache, settings: Settings, scaling: Scaling) -> Step:
        """The step that each shard takes on its part of `.grad`."""
        grads = [param.grad for param in cache.params]
        if cache.comm is not ALONE:
            for i, (shard, grad) in enumerate(zip(cache.shards, grads)):
                if grad is not None and isinstance(shard, DTensorShard):
                    grads[i] = self.part_of(grad, shard)
        self.fetch_weights()
        return Step(cache.kernels, grads, settings, cache.comm, scaling)

    def part_of(self, grad: Tensor, shard: DTensorShard) -> Tensor:
        if grad.layout is not torch.strided:
            raise RuntimeError(SPARSE)
        return shard.gradient(grad)

    def traffic(self, shards: Sequence[Shard], matrices: float) -> dict[str, str]:
        """The summary's lines on what travels. The matrix types send `matrices` bytes."""
        sent = f"{summary.mebibytes(matrices)} of matrices an iteration" if matrices else "nothing"
        return {"sends": f"{sent}, beside what the model's wrapper sends"}

    def fetch_weights(self) -> None:
        """Brings the shards' weights up to date with the model's."""

    def publish_weights(self, exactly: bool = False) -> None:
        """Gives the model every rank's shards; `exactly` rules out compression."""
