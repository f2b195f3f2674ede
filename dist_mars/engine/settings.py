"""What the groups' options mean for a step, and for each tensor's state."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_mars.algorithm.preconditioners import is_elementwise, make_preconditioner, split_parts
from dist_mars.algorithm.rule import Rule, make_rule
from dist_mars.algorithm.state import Buffer, needed_buffers
from dist_mars.compat import private
from dist_mars.engine.shard import Shard
from dist_mars.options import Options
from dist_mars.primitives.blocks import is_worth_quantizing


class Settings:
    """The options of every group at one moment. Group i has rules 2 i (1-D) and 2 i + 1."""

    def __init__(self, groups: Sequence[Options], exact: bool = False) -> None:
        if private.is_tracing():
            groups = [o._replace(foreach=False, fused=None) for o in groups]
        self.groups = groups
        self.exact = exact
        self.rules: list[Rule] = [make_rule(o, matrix) for o in groups for matrix in (False, True)]
        self.preconditioners = list(map(make_preconditioner, groups))
        self.max_grad_norm = groups[0].max_grad_norm
        self.skips = any(o.skip_nonfinite for o in groups)
        self.cautious = any(o.caution for o in groups)
        self.elementwise = all(is_elementwise(o.mars_type) for o in groups)

    def structure(self) -> tuple:
        """Returns all that decides on buffers and kernels. Other options may change."""
        return (
            self.exact,
            [(rule.kind, rule.corrected, rule.single_buffer, rule.amsgrad) for rule in self.rules],
            [(o.state_dtype, o.foreach, o.fused) for o in self.groups],
            [(o.stacked, o.split_sizes, o.split_dim, o.transposed) for o in self.groups],
        )

    def rule_index(self, param: Tensor, group: int) -> int:
        return 2 * group + (param.dim() >= 2)

    def quantizes_state(self, param: Tensor, group: int) -> bool:
        is_int8 = self.groups[group].state_dtype == torch.int8
        return is_int8 and is_worth_quantizing(list(param.shape))

    def buffers(self, shard: Shard, group: int) -> list[Buffer]:
        param, options = shard.param, self.groups[group]
        rule = self.rules[self.rule_index(param, group)]
        if not (param.is_floating_point() or param.is_complex()) or param.element_size() < 2:
            raise ValueError(f"MARS cannot step a parameter of type {param.dtype}")
        if param.is_complex() and (not is_elementwise(rule.kind) or param.element_size() < 8):
            raise ValueError(f"mars_type={rule.kind!r} cannot step {param.dtype} parameters")
        self.check_splits([param], group)
        if self.quantizes_state(param, group) and shard.splits_a_block():
            options = options._replace(state_dtype=torch.bfloat16)
        return needed_buffers(param, rule, options, self.exact)

    def check_splits(self, params: Sequence[Tensor], group: int) -> None:
        p = self.preconditioners[group]
        if p.split_sizes is not None and not is_elementwise(p.kind):
            for param in params:
                if param.dim() >= 2:
                    split_parts(p, list(param.shape))
