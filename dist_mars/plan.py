"""The slots of a list of parameters: built once, and checked against the live state each step."""

import weakref
from collections.abc import Callable, MutableMapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dist_mars.batch import Batch
from dist_mars.kernels.base import Slot
from dist_mars.kernels.upload import refuse_set_up_under_capture
from dist_mars.options import Options
from dist_mars.rule import Rule, orthogonalizes, rule_for
from dist_mars.share import Share
from dist_mars.state import as_real, buffer_dtypes

State = MutableMapping[Tensor, dict[str, Any]]


class Settings:
    """The options of every group at one moment. Group i has rules 2 i (1-D) and 2 i + 1."""

    def __init__(self, groups: Sequence[Options], exact: bool = False) -> None:
        self.groups = groups
        self.exact = exact
        self.rules: list[Rule] = [rule_for(o, matrix) for o in groups for matrix in (False, True)]

    def structure(self) -> tuple:
        """All that decides on buffers and kernels. The other options are free to change."""
        return (
            self.exact,
            [(rule.kind, rule.corrected, rule.amsgrad) for rule in self.rules],
            [(o.state_dtype, o.foreach, o.fused) for o in self.groups],
        )

    def rule_index(self, param: Tensor, group: int) -> int:
        return 2 * group + (param.dim() >= 2)

    def buffers(self, param: Tensor, group: int) -> dict[str, torch.dtype]:
        rule = self.rules[self.rule_index(param, group)]
        if not (param.is_floating_point() or param.is_complex()) or param.element_size() < 2:
            raise ValueError(f"MARS cannot step a parameter of type {param.dtype}")
        if param.is_complex() and (orthogonalizes(rule.kind) or param.element_size() < 8):
            raise ValueError(f"mars_type={rule.kind!r} cannot step {param.dtype} parameters")
        dtypes = buffer_dtypes(param.dtype, rule, self.groups[group].state_dtype)
        if self.exact:
            dtypes.pop("last_grad", None)
            dtypes["prev_param"] = param.dtype
        return dtypes


class Member(NamedTuple):
    position: int  # among all the parameters
    group: int
    share: Share


class Plan:
    """Creates or conforms the state of `members`, and holds it in the form that kernels take."""

    def __init__(
        self,
        params: Sequence[Tensor],
        members: Sequence[Member],
        state: State,
        settings: Settings,
    ) -> None:
        self.positions = [member.position for member in members]
        self.shares = [member.share for member in members]
        self.slots: list[Slot] = []
        self._others = sorted(set(range(len(params))) - set(self.positions))
        self._structure = settings.structure()
        _refuse_shared_memory(self.shares)
        for position, group, share in members:
            param, options = share.param, settings.groups[group]
            refuse_set_up_under_capture(param.device)
            dtypes = settings.buffers(param, group)
            entry = state.setdefault(param, {})
            try:
                conformed = share.conform(entry, dtypes)
            except ValueError as error:
                raise ValueError(f"the state of parameter {position}: {error}") from None
            entry.clear()
            entry.update(conformed)
            local = {name: share.part_of(entry[name]) for name in dtypes} | {"step": entry["step"]}
            self.slots.append(
                Slot(
                    weight=as_real(share.weight),
                    state={name: _alias(buffer) for name, buffer in local.items()},
                    rule=settings.rule_index(param, group),
                    shape=(*param.shape, 2) if param.is_complex() else tuple(param.shape),
                    place=share.place(),
                    foreach=options.foreach,
                    fused=options.fused,
                )
            )
        self._params = list(params)  # held, so that their ids are not given to others
        values = [value for share in self.shares for value in state[share.param].values()]
        self._on_stale: weakref.WeakMethod | None = None
        me = weakref.proxy(self)  # a cycle would delay freeing the state
        tensors = [value for value in values if isinstance(value, Tensor)]
        self._watched = [weakref.ref(tensor, lambda _: me._expire()) for tensor in tensors]
        self._fingerprint = self._take_fingerprint(params, state)

    def when_stale(self, method: Callable[["Plan"], None]) -> None:
        """Calls `method` once a tensor of the state has died, as in offloading, so that the owner
        can let go of the plan and of the memory that it holds."""
        self._on_stale = weakref.WeakMethod(method)

    def _expire(self) -> None:
        self._fingerprint = []
        if self._on_stale and (method := self._on_stale()):
            method(self)

    @cached_property
    def batch(self) -> Batch:
        return Batch(self.slots)

    def fits(
        self,
        params: Sequence[Tensor],
        state: State,
        settings: Settings,
        wanted: Callable[[int], bool],
    ) -> bool:
        """False once a tensor was moved or replaced, or another position is `wanted`."""
        return (
            self._structure == settings.structure()
            and self._fingerprint == self._take_fingerprint(params, state)
            and not any(map(wanted, self._others))
        )

    def _take_fingerprint(self, params: Sequence[Tensor], state: State) -> list[list]:
        values = [value for entry in map(state.get, params) if entry for value in entry.values()]
        return [
            list(map(id, params)),
            [share.whereabouts() for share in self.shares],
            list(map(id, values)),
            [value.data_ptr() for value in values if type(value) is Tensor],
        ]


def _refuse_shared_memory(shares: Sequence[Share]) -> None:
    """Threads and ranks would overwrite each other's updates."""
    starts = [share.whereabouts()[0] for share in shares if share.param.numel()]
    starts = [start for start in starts if start]
    if len(set(starts)) < len(starts):
        raise ValueError(
            "two parameters share their memory. To tie weights, assign the parameter itself "
            "(b.weight = a.weight), not its .data."
        )


def _alias(tensor: Tensor) -> Tensor:
    """An alias keeps the memory alive even if someone assigns to the tensor's `.data`."""
    return as_real(tensor if torch.is_grad_enabled() else tensor.detach())
