"""The step plan: what is worked out once for a list of parameters, and checked at each step."""

import weakref
from collections.abc import Callable, MutableMapping, Sequence
from functools import cached_property
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dist_mars.algorithm.quantization import is_quantized
from dist_mars.algorithm.state import COLUMN_OF, kernel_key
from dist_mars.compat import private
from dist_mars.engine.comm import LOCAL, StepComm
from dist_mars.engine.settings import Settings
from dist_mars.engine.shard import Shard
from dist_mars.kernels.base import Operands
from dist_mars.kernels.dispatch import Dispatch
from dist_mars.primitives.strides import as_real, overlap

# An optimizer's `state`: an entry for each parameter.
Entries = MutableMapping[Tensor, dict[str, Any]]


class StepPlan:
    """The kernels and their operands, for the shards of the parameters at `positions`.

    `on_expiry` is a method to call once a tensor of the state has died, as in offloading. Its owner
    can then drop the plan, and so free the memory that the plan holds.
    """

    def __init__(
        self,
        positions: list[int],
        groups: Sequence[int],
        shards: Sequence[Shard],
        entries: Entries,
        settings: Settings,
        comm: StepComm = LOCAL,
        on_expiry: Callable[["StepPlan"], None] | None = None,
    ) -> None:
        self.positions, self.groups, self.shards, self.comm = positions, groups, shards, comm
        self.params = [shard.param for shard in shards]
        self.tensors: list[Operands] = []
        self._structure = settings.structure()
        _refuse_shared_memory(shards)
        for group, shard in zip(groups, shards):
            param, options = shard.param, settings.groups[group]
            keys = ["step", *filter(COLUMN_OF.__contains__, entries[param])]
            operands = {kernel_key(key): _alias(private.local(entries[param][key])) for key in keys}
            self.tensors.append(
                Operands(
                    weight=as_real(shard.weight),
                    state=operands,
                    rule=settings.rule_index(param, group),
                    shape=(*param.shape, 2) if param.is_complex() else tuple(param.shape),
                    place=shard.place(quantized=is_quantized(operands)),
                    foreach=options.foreach,
                    fused=options.fused,
                    layout=shard.layout(),
                )
            )
        values = _values(self.params, entries)
        self._on_expiry = on_expiry and weakref.WeakMethod(on_expiry)
        me = weakref.ref(self)  # a cycle would delay freeing the state
        tensors = [value for value in values if isinstance(value, Tensor)]
        self._watched = [weakref.ref(tensor, lambda _: _expire(me())) for tensor in tensors]
        self._ids = list(map(id, chain(self.params, values)))
        self._is_plain = [type(value) is Tensor for value in values]
        self._is_dtensor = [isinstance(value, DTensor) for value in values]
        self._dtensor_params = any(isinstance(param, DTensor) for param in self.params)
        self._addresses = self._addresses_now(values)
        self._forms = list(map(_form, self._weights()))
        self._as_before = private.form_check(self._weights())

    def expire(self) -> None:
        self._ids = []
        if self._on_expiry and (method := self._on_expiry()):
            method(self)

    @cached_property
    def kernels(self) -> Dispatch:
        return Dispatch(self.tensors)

    def is_valid(
        self, params: Sequence[Tensor], positions: list[int], entries: Entries, settings: Settings
    ) -> bool:
        """Returns False once a tensor was moved or replaced, or others are to be stepped."""
        if positions != self.positions or self._structure != settings.structure():
            return False
        params = list(map(params.__getitem__, positions))
        values = _values(params, entries)
        return (
            self._ids == list(map(id, chain(params, values)))
            and self._addresses == self._addresses_now(values)
            and (self._as_before(*self._weights()) or self._forms == [*map(_form, self._weights())])
        )

    def _weights(self) -> list[Tensor]:
        return list(map(private.local, self.params)) if self._dtensor_params else self.params

    def _addresses_now(self, values: list[Any]) -> list[int]:
        """Returns every address that the kernels hold, so that none outlives its memory."""
        shards = map(private.inside_dtensor, compress(values, self._is_dtensor))
        tensors = chain(self._weights(), compress(values, self._is_plain), shards)
        return list(map(Tensor.data_ptr, tensors))


def _expire(plan: StepPlan | None) -> None:
    if plan is not None:
        plan.expire()


def _values(params: Sequence[Tensor], entries: Entries) -> list[Any]:
    return [value for entry in map(entries.get, params) if entry for value in entry.values()]


def _form(weight: Tensor) -> tuple:
    return weight.shape, weight.stride(), weight.dtype


def _refuse_shared_memory(shards: Sequence[Shard]) -> None:
    """Raises if two weights overlap, since threads and ranks would overwrite each other."""
    weights = [private.local(shard.param) for shard in shards]
    if overlap([weight for weight in weights if weight.numel() and weight.data_ptr()]):
        raise ValueError(
            "two parameters share their memory. To tie weights, assign the parameter itself "
            "(b.weight = a.weight), not its .data; to tie a part, slice it in forward."
        )


def _alias(tensor: Tensor) -> Tensor:
    """Returns a real alias, which keeps the memory alive if someone assigns to `.data`."""
    return as_real(tensor if torch.is_grad_enabled() else tensor.detach())
