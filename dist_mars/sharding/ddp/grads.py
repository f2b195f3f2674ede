"""Manages `.grad` under the hook, from a synced backward until autograd next adds to it."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dist_mars.comm.collective import Pending
from dist_mars.compat import private
from dist_mars.mesh import ddp_modules
from dist_mars.mesh.step_check import check_all_ranks_read
from dist_mars.sharding.ddp.bucket import Bucket
from dist_mars.sharding.ddp.mean_grad.local import GradData, is_sharded
from dist_mars.sharding.ddp.mean_grad.tensor import MeanGrad
from dist_mars.sharding.ddp.partition import REPLICATE_BELOW
from dist_mars.sharding.ddp.training_state import Iteration, TrainingState

SECOND_BACKWARD = (
    "a second backward ran before step(), but stepping in backward has already used the first. To "
    "accumulate, run all but the last backward under ddp.no_sync(). To do that, or to drop a "
    "batch, you can also use register_ddp(ddp, step_in_backward=False)."
)


class Grads:
    """Puts MeanGrads into `.grad`. DDP cannot take one, so they turn plain before it next adds."""

    def __init__(
        self, params: Sequence[Tensor], iteration: Iteration, reduce_dtype: torch.dtype | None
    ) -> None:
        self.params, self.iteration, self._reduce_dtype = params, iteration, reduce_dtype
        self._buckets: Sequence[Bucket] = ()  # empty unless `.grad` is a mean
        self._published: dict[int, weakref.ref[GradData]] = {}  # by the parameter's id
        # What the user still holds of a gradient to which backward is adding.
        self._held_by_user = weakref.WeakValueDictionary[int, GradData]()
        # These are the nodes that DDP holds. A tensor's own hook would also run for autograd.grad.
        nodes = [torch.autograd.graph.get_gradient_edge(param).node for param in params]
        self._hooks = [
            node.register_prehook(partial(self._on_gradient, p)) for node, p in zip(nodes, params)
        ]
        ddp_modules.WATCHERS.add(self)

    def publish(
        self,
        buckets: Sequence[Bucket],
        norms: Tensor | None,
        rebuild_ddp_buckets: Callable[[], None] | None,
    ) -> None:
        """Replaces each `.grad` with a MeanGrad.

        With shard_grads=False there are no `norms`, and `.grad` has the full mean already. It is
        then wrapped only if backward has stepped, to keep it from being changed.
        """
        self._buckets, held = buckets, dict(self._held_by_user)
        self._held_by_user.clear()
        if norms is None and self.iteration.state is not TrainingState.UPDATED:
            return
        grads, each_norm = [], () if norms is None else norms.unbind()
        for bucket in buckets:
            for i, shard, tensor in zip(bucket.indices, bucket.shards, bucket.grad_shards):
                param = shard.param
                if param.grad is None:  # no rank has used it
                    continue
                if norms is None:
                    local = GradData(param.grad.detach(), None, self.iteration, {})
                else:
                    sharded_as = None if shard.spec.dim is None else shard
                    local = GradData(tensor, sharded_as, self.iteration, {"norm": each_norm[i]})
                if id(param) in held:  # as in one process, accumulating keeps the tensor
                    vars(held[id(param)]).update(vars(local))
                grads.append((param, MeanGrad(held.get(id(param), local), param)))
        if rebuild_ddp_buckets:  # which cannot read a MeanGrad
            for param in self.params:
                param.grad = None
            rebuild_ddp_buckets()
        for param, grad in grads:
            param.grad = grad
        self._published = {id(param): weakref.ref(grad.local) for param, grad in grads}

    def are_as_published(self) -> bool:
        """Returns whether no `.grad` has been replaced, other than by None."""
        published = {key: ref() for key, ref in self._published.items()}
        return all(
            type(p.grad) is MeanGrad and p.grad.local is published.get(id(p))
            for p in self.params
            if p.grad is not None
        )

    def state_without_update(self) -> TrainingState:
        """Returns the state that `.grad` is in, leaving aside what backward has stepped."""
        return TrainingState.MODIFIED if self._buckets else TrainingState.ACCUMULATING

    @torch.no_grad()
    def gather(self) -> None:
        """All-gathers each `.grad`. They turn into plain tensors, unless they are read-only."""
        self.iteration.mark_modified()
        means = {id(p): p.grad.local for p in self.params if isinstance(p.grad, MeanGrad)}
        if any(local.shard for local in means.values()):
            check_all_ranks_read(self.params[0].device, self.iteration.group)
            for bucket in self._buckets:
                _gather_bucket(bucket, [means.get(id(param)) for param in bucket.params])
        for param in self.params:  # the user may have put back an earlier backward's
            if is_sharded(param.grad):
                param.grad.local.set_full(param.grad.full_tensor())  # type: ignore[union-attr]
        for param in () if self.iteration.state is TrainingState.UPDATED else self.params:
            if isinstance(param.grad, MeanGrad):
                local = param.grad.local
                local.set_full(_outside_buffers(local.tensor))
                param.grad = local.tensor

    def close(self, as_local: bool) -> None:
        """Leaves plain gradients: the full mean, or with `as_local` any that average to it."""
        if as_local:
            self._before_accumulating()
        else:
            self.gather()
        ddp_modules.WATCHERS.discard(self)
        for hook in self._hooks:
            hook.remove()

    def before_wrapping(self, module: nn.Module) -> None:
        """Makes `.grad` plain if a new DDP is about to read it."""
        if not set(map(id, self.params)).isdisjoint(map(id, module.parameters())):
            self._before_accumulating()

    def _on_gradient(self, param: Tensor, grads: Any) -> None:
        self._before_accumulating()
        if self._held_by_user and param.grad is None:
            self._held_by_user.pop(id(param), None)

    def _before_accumulating(self) -> None:
        if not self._buckets:
            return
        if self.iteration.state is TrainingState.UPDATED:
            self.iteration.state, self.iteration.error = TrainingState.INVALID, SECOND_BACKWARD
        elif self.iteration.state is not TrainingState.INVALID:
            self.iteration.state = TrainingState.ACCUMULATING
        self._make_plain()  # all at once, since DDP also reads those of unused parameters

    @private.not_compiled
    @torch.no_grad()
    def _make_plain(self) -> None:
        """Leaves plain gradients whose mean over the ranks is what the shards hold."""
        means = [(param, param.grad) for param in self.params if isinstance(param.grad, MeanGrad)]
        self._held_by_user.update({id(param): grad.local for param, grad in means})
        if any(self._must_be_full(param, grad.local) for param, grad in means):
            self.gather()
        # Whoever still holds one that has left `.grad` must not see the next one in its buffer.
        for local in {ref() for ref in self._published.values()} - {g.local for _, g in means}:
            if local is not None:
                local.tensor = local.tensor.clone()
        for param, grad in means:
            tensor, shard = grad.local.tensor, grad.local.shard
            if shard is None:
                full = _outside_buffers(tensor)
            else:
                # Only this rank has this shard, and the next reduce-scatter divides by the ranks.
                full = torch.zeros_like(param)
                torch.mul(tensor, shard.spec.ranks, out=shard.local_shard(full))
            param.grad = full
            grad.local.set_full(full)
        self._published, self._buckets = {}, ()

    def _must_be_full(self, param: Tensor, local: GradData) -> bool:
        """Returns whether a shard times the ranks could overflow fp16, or be seen by a hook."""
        is_fp16 = torch.float16 in (param.dtype, self._reduce_dtype)
        return (is_fp16 or private.has_accumulate_hook(param)) and "zero" not in local.cached


def _gather_bucket(bucket: Bucket, grads: list[GradData | None]) -> None:
    buffer, full = torch.zeros_like(bucket.grad_buffer), list(map(torch.empty_like, bucket.params))
    for target, local in zip(bucket.layout.split(buffer), grads):
        if local and local.shard:
            target.copy_(local.tensor)
    Pending(bucket.gather_uncompressed(full, buffer)).wait()
    bucket.gather_uncompressed.release()
    for tensor, local in zip(full, grads):
        if local and local.shard:
            local.set_full(tensor)


def _outside_buffers(full: Tensor) -> Tensor:
    """Copies the gradient of a replicated tensor out of the buffer, which backward reuses."""
    return full.clone() if full.numel() < REPLICATE_BELOW else full
