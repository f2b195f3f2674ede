"""Writes the lines of `summary()`."""

import textwrap
from collections.abc import Mapping, Sequence

from dist_mars.algorithm.preconditioners import is_elementwise
from dist_mars.comm.communicator import LEAVES_NODE
from dist_mars.engine.settings import Settings
from dist_mars.engine.shard import Shard
from dist_mars.options import LATER_OPTIONS

MOST_NAMES = 8
MIB = 1 << 20


def table(lines: Mapping[str, str]) -> str:
    return "\n".join(
        f"{label:<11} {textwrap.indent(text, ' ' * 12).lstrip()}" for label, text in lines.items()
    )


def mebibytes(size: float) -> str:
    return f"{size / MIB:,.2f} MiB" if size >= MIB / 10 else f"{size:,.0f} bytes"


def group_text(
    settings: Settings, group: int, shards: Sequence[Shard], names: Sequence[str]
) -> str:
    """Returns a line for each rule, since a group's 1-D tensors may follow one of their own."""
    members: dict[str, list[int]] = {}
    for i, shard in enumerate(shards):
        rule = _rule_text(settings, settings.rule_index(shard.param, group))
        members.setdefault(rule if shard.param.requires_grad else "frozen", []).append(i)
    lines = []
    for rule, indices in members.items():
        weights = sum(shards[i].param.numel() for i in indices)
        line = f"{rule}: {len(indices):,} tensor{'s' * (len(indices) > 1)}, {weights:,} weights"
        lines.append(f"{line} ({_kinds([names[i] for i in indices])})" if names else line)
    return "\n".join(lines) or "empty"


def _rule_text(settings: Settings, index: int) -> str:
    rule, options = settings.rules[index], settings.groups[index // 2]
    words = [rule.kind, f"gamma={options.gamma if rule.corrected else rule.grad_share:g}"]
    words.append(f"weight_decay={rule.decay + rule.l2:g}")
    if not is_elementwise(rule.kind):
        later = {name: getattr(options, name) for name in LATER_OPTIONS}
        words += [f"{name}={x}" for name, x in later.items() if x != LATER_OPTIONS[name]]
    return ", ".join(words)


def _kinds(names: Sequence[str]) -> str:
    """Names each kind of layer once: "qkv" for blocks.0.qkv.weight."""
    kinds = dict.fromkeys(name.removesuffix(".weight").rpartition(".")[2] for name in names)
    return ", ".join([*list(kinds)[:MOST_NAMES], *["..."] * (len(kinds) > MOST_NAMES)])


def state_text(settings: Settings, shards: Sequence[tuple[Shard, int]]) -> str:
    """Returns the state's size. It follows from the options, so it needs no step."""
    own = full = 0
    for shard, group in shards:
        for b in settings.buffers(shard, group):
            part = shard if b.shape is None else shard.with_shape(b.shape, b.sharded_dims)
            own += part.weight.numel() * b.dtype.itemsize
            full += part.param.numel() * b.dtype.itemsize
    if own == full:
        return mebibytes(own)
    return f"{mebibytes(own)} on this rank, {mebibytes(full)} unsharded"


def traffic_text(sent: Mapping[str, int] | None) -> str:
    if sent is None:
        return "not known before the first step"
    sizes = {label: size for label, size in sorted(sent.items()) if size}
    leaving = sizes.pop(LEAVES_NODE, 0)
    each = ", ".join(f"{label} {mebibytes(size)}" for label, size in sizes.items())
    text = f"{mebibytes(sum(sizes.values()))} in the last iteration ({each})" if each else "nothing"
    return text + f", of which {mebibytes(leaving)} leave the node" * bool(leaving)
