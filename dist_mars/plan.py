"""The slots of a list of parameters: built once, and checked against the live state each step."""

from collections.abc import Callable, MutableMapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dist_mars.batch import Batch
from dist_mars.kernels.base import Slot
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
        self, params: Sequence[Tensor], members: Sequence[Member], state: State, settings: Settings
    ) -> None:
        self.positions = [member.position for member in members]
        self.shares = [member.share for member in members]
        self.slots: list[Slot] = []
        self._others = sorted(set(range(len(params))) - set(self.positions))
        self._structure = settings.structure()
        self._buffers: list[Tensor] = []
        for position, group, share in members:
            param, options = share.param, settings.groups[group]
            dtypes = settings.buffers(param, group)
            entry = state.setdefault(param, {})
            try:
                conformed = share.conform(entry, dtypes)
            except ValueError as error:
                raise ValueError(f"the state of parameter {position}: {error}") from None
            entry.clear()
            entry.update(conformed)
            local = {name: share.part_of(entry[name]) for name in dtypes} | {"step": entry["step"]}
            self._buffers += local.values()
            self.slots.append(
                Slot(
                    weight=_alias(share.weight),
                    state={name: _alias(buffer) for name, buffer in local.items()},
                    rule=settings.rule_index(param, group),
                    shape=(*param.shape, 2) if param.is_complex() else tuple(param.shape),
                    place=share.place(),
                    foreach=options.foreach,
                    fused=options.fused,
                )
            )
        # Holding on to everything keeps its ids from being given to something else.
        self._held = list(params), [list(state[share.param].values()) for share in self.shares]
        self._fingerprint = self._take_fingerprint(params, state)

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

    def _take_fingerprint(self, params: Sequence[Tensor], state: State) -> list[list[int]]:
        return [
            list(map(id, params)),
            [share.address() for share in self.shares],
            [id(value) for entry in map(state.get, params) if entry for value in entry.values()],
            list(map(Tensor.data_ptr, self._buffers)),
        ]


def _alias(tensor: Tensor) -> Tensor:
    """An alias keeps the memory alive even if someone assigns to the tensor's `.data`."""
    return as_real(tensor if torch.is_grad_enabled() else tensor.detach())
