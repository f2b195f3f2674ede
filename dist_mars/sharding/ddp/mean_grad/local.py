"""What one rank holds of a mean gradient, and the checks before an operation on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dist_mars.compat import private
from dist_mars.mesh.step_check import check_all_ranks_read
from dist_mars.sharding.ddp.shard import ParamShard
from dist_mars.sharding.ddp.training_state import Iteration, TrainingState

NOT_FULL = (
    "{} needs the whole gradient, but after register_ddp each rank holds a shard of .grad. First "
    "call optimizer.gather_grads() on every rank, or use register_ddp(ddp, shard_grads=False)."
)
READ_ONLY = (
    "{} would change .grad, but with step_in_backward=True backward has already stepped on it. "
    "To clip, unscale or edit gradients, use register_ddp(ddp, step_in_backward=False)."
)


@dataclass(eq=False)
class GradData:
    """This rank's data of a gradient. Its aliases, such as `.data`, share it."""

    tensor: Tensor
    shard: ParamShard | None  # None if `tensor` is the full gradient
    iteration: Iteration
    cached: dict[str, Any]  # of the full tensor: its "norm", that it is "zero", or see FROM_NORM
    is_copy: bool = False  # of a `.grad`, so that step() will not read it

    def set_full(self, full: Tensor) -> None:
        self.tensor, self.shard, self.cached = full, None, {}


class GradWrapper(Tensor):
    """A tensor without memory of its own. MeanGrad gives it its operations."""

    local: GradData

    @staticmethod
    def __new__(cls, local: GradData, like: Tensor) -> Any:
        grad = private.wrapper_tensor(cls, like, local.tensor)
        grad.local = local
        return grad


def wrappers_in(arg: Any) -> list[GradWrapper]:
    return [t for t in (arg if isinstance(arg, list) else [arg]) if isinstance(t, GradWrapper)]


def is_sharded(value: Any) -> bool:
    return isinstance(value, GradWrapper) and value.local.shard is not None


def unwrap(tree: Any) -> Any:
    """Replaces each gradient among an operation's arguments with its local tensor."""
    if isinstance(tree, dict):
        return dict(zip(tree, unwrap([*tree.values()])))
    if isinstance(tree, (list, tuple)):
        return [t.local.tensor if isinstance(t, GradWrapper) else unwrap(t) for t in tree]
    return tree.local.tensor if isinstance(tree, GradWrapper) else tree


def require_full(name: str, grads: Sequence[GradWrapper]) -> Sequence[GradWrapper]:
    if any(map(is_sharded, grads)):
        raise RuntimeError(NOT_FULL.format(name))
    return grads


def before_collective(grads: Sequence[Any]) -> None:
    if first := next((grad.local for grad in grads if is_sharded(grad)), None):
        check_all_ranks_read(first.tensor.device, first.iteration.group)


def before_writing(name: str, grads: Sequence[GradData]) -> None:
    for iteration in {local.iteration for local in grads if not local.is_copy}:
        if iteration.state is TrainingState.UPDATED:
            raise RuntimeError(READ_ONLY.format(name))
        iteration.mark_modified()


def run_on_full(
    func: Any, args: Any, kwargs: dict, grads: Sequence[GradWrapper], written: Sequence[GradWrapper]
) -> Any:
    """Runs an operation on gradients that this rank holds in full."""
    result = func(*unwrap(args), **unwrap(kwargs))
    for grad in grads if func.is_view else written:
        grad.local.cached = {}
    if written:
        return None if result is None else kwargs.get("out", args[0])
    # A view stays wrapped for as long as a write through it must be noticed.
    cls, local = type(grads[0]), grads[0].local
    is_watched = local.iteration.state in (TrainingState.REDUCED, TrainingState.UPDATED)
    if func.is_view and is_watched and not local.is_copy:
        return private.map_tensors(lambda v: cls(GradData(v, None, local.iteration, {}), v), result)
    return result
