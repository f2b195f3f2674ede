"""Parameter groups from a model: which rule, which decay, and where fused weights are cut."""

import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, jit, nn

from dist_mars.algorithm.preconditioners import is_elementwise
from dist_mars.compat import private
from dist_mars.options import checked

Overrides = Mapping[str, Mapping[str, Any]]

_ADAMW: dict[str, Any] = {"mars_type": "adamw"}
# None makes 1-D tensors follow the group's decay, whatever the constructor was given.
_NO_DECAY: dict[str, Any] = _ADAMW | {"weight_decay": 0.0, "weight_decay_1d": None}

# Bare parameters that are looked up or added, and so are no matrices, whatever their shape.
_TABLE = re.compile(r"(^|_)(emb\w*|pos|position\w*|tokens?|bias\w*|wte|wpe|A_log)(_|\d*$)")
_EXPERTS = re.compile(r"[Ee]xpert|Mo[Ee]|MOE|(\b|_)moe")
_HEADS = {"lm_head", "embed_out", "head", "head_dist", "classifier", "score", "qa_outputs"}
_HEADS_IF_LAST = _HEADS | {"heads", "fc", "output", "output_layer", "to_logits", "unembed"}
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "proj", "c_proj", "wo", "o", "out", "to_out", "dense")


class _Place(NamedTuple):
    """Where a parameter is found. A tied one has several."""

    name: str
    param: Tensor
    module: nn.Module  # holds the parameter
    label: str  # "qkv", both for a layer's `qkv.weight` and for a bare parameter `qkv`
    block: nn.Module  # has `label` as an attribute


class Choice(NamedTuple):
    """A trainable parameter, the options that suit it, and those that the user gave for it."""

    name: str
    param: Tensor
    hidden: bool
    options: dict[str, Any]
    override: dict[str, Any]


def param_groups(
    model: nn.Module, mars_type: str, *, overrides: Overrides | None = None
) -> list[dict[str, Any]]:
    """Groups for `Mars` or `ShardedMars`: one for each set of options, in the model's order.

    Hidden matrices get `mars_type`, with the splits and stacks that can be confirmed. The rest
    gets `adamw`, and embeddings and 1-D tensors no decay. Frozen parameters are left out.
    `overrides` maps fnmatch patterns of names to options, and a later pattern wins.
    docs/groups.md lists what is recognised.
    """
    return grouped((c, c.options | c.override) for c in choices(model, mars_type, overrides))


def grouped(chosen: Iterable[tuple[Choice, dict[str, Any]]]) -> list[dict[str, Any]]:
    groups: dict[frozenset[Any], dict[str, Any]] = {}
    for choice, options in chosen:
        options = {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}
        group = groups.setdefault(
            frozenset(options.items()), {"params": [], "param_names": [], **options}
        )
        group["params"].append(choice.param)
        group["param_names"].append(choice.name)
    return list(groups.values())


def choices(model: nn.Module, mars_type: str, overrides: Overrides | None) -> Iterator[Choice]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"groups are made from the model itself, not a {type(model).__name__}")
    if not isinstance(overrides, Mapping | None):
        raise TypeError(f"overrides must be a dict of patterns, not a {type(overrides).__name__}")
    hidden = checked({"mars_type": mars_type})
    model = _unwrapped(model)
    places = list(_places(model, "", model))
    if any(isinstance(place.module, jit.ScriptModule) for place in places):
        raise TypeError("TorchScript hides the kinds of layers; call param_groups before scripting")
    chosen = _overridden(places, overrides or {})
    stacks = {p.param for p in places if chosen.get(p.param, {}).get("stacked", _is_stack(p))}
    undecayed = {p.param for p in places if _is_table_or_vector(p)}
    adamw = _heads(model, places) | {p.param for p in places if not _is_hidden(p, stacks)}

    first: dict[Tensor, _Place] = {}
    for place in places:
        if place.param.requires_grad:
            first.setdefault(place.param, place)
    for param, place in first.items():
        options = _NO_DECAY if param in undecayed else _ADAMW if param in adamw else hidden
        is_hidden, override = options is hidden, chosen.get(param, {})
        if not is_elementwise((options | override)["mars_type"]):
            options = _layout(place, param in stacks) | options
        yield Choice(place.name, param, is_hidden, options, override)


def _unwrapped(module: nn.Module) -> nn.Module:
    parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    inner = module.get_submodule("module") if parallel else private.wrapped_module(module)
    return module if inner is None else _unwrapped(inner)


def _places(module: nn.Module, prefix: str, parent: nn.Module) -> Iterator[_Place]:
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        if name == "weight":
            yield _Place(prefix + name, param, module, prefix[:-1].rpartition(".")[2], parent)
        else:
            yield _Place(prefix + name, param, module, name, module)
    for name, child in module.named_children():
        yield from _places(_unwrapped(child), f"{prefix}{name}.", module)


def _overridden(places: list[_Place], overrides: Overrides) -> dict[Tensor, dict[str, Any]]:
    chosen: dict[Tensor, dict[str, Any]] = {}
    for pattern, given in overrides.items():
        if not isinstance(given, Mapping):
            raise TypeError(f"the override {pattern!r} must be a dict of options, not {given!r}")
        options = checked(given)
        if unknown := [name for name in given if name not in options]:
            raise ValueError(f"the override {pattern!r} sets {unknown[0]!r}, which is no option")
        matched = [p.param for p in places if fnmatchcase(p.name, pattern)]
        if not matched:
            examples = ", ".join(repr(p.name) for p in places[:3])
            raise ValueError(
                f"the override {pattern!r} matches no parameter. A pattern must match a whole "
                f"name, without any wrapper's prefix, such as {examples}"
            )
        for param in matched:
            chosen[param] = chosen.get(param, {}) | options
    return chosen


def _is_a(module: nn.Module, pattern: str) -> bool:
    """By name, so that no library is imported. FSDP2 swaps a module's class for a subclass."""
    return any(re.search(pattern, f"{c.__module__}.{c.__name__}") for c in type(module).__mro__)


def _is_conv(place: _Place) -> bool:
    return place.param.ndim > 2 and hasattr(place.module, "kernel_size") and "weight" in place.name


def _is_table_or_vector(place: _Place) -> bool:
    module, shape = place.module, place.param.shape
    if len(shape) < 2 or isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return True
    if isinstance(module, nn.Linear) or _is_conv(place):
        return False
    is_vector = sum(size > 1 for size in shape) < 2  # shaped to broadcast
    named = _TABLE.search(place.label) or re.search(r"norm\.\w+$", place.name)
    return is_vector or bool(named) or _is_a(module, "(Norm|Embedding)$")


def _is_hidden(place: _Place, stacks: set[Tensor]) -> bool:
    shape = place.param.shape
    if re.search(r"(^|\.)patch_embed", place.name):
        return False
    if _is_conv(place):
        # A depthwise filter sees one channel, and orthogonalising would mix unrelated ones.
        depthwise = shape[1] == 1 and getattr(place.module, "groups", 1) > 1
        return not depthwise and min(shape[0], shape[1:].numel()) > 1
    # Of any other tensor with more dimensions, we cannot tell which make the matrix.
    return min(shape) > 1 if len(shape) == 2 else len(shape) > 2 and place.param in stacks


def _heads(model: nn.Module, places: list[_Place]) -> set[Tensor]:
    matrices = [p for p in places if p.param.ndim >= 2]
    found = [p for p in matrices if p.label in _HEADS or "lm_heads" in p.name.split(".")]
    heads = {p.param for p in found}
    layers = [p for p in matrices if isinstance(p.module, nn.Linear) or _is_conv(p)]
    if not layers or any(not _in_block(p) for p in found):
        return heads
    last = layers[-1]
    path = last.name.split(".")[:-1]
    tables = {p.param.shape[0] for p in places if isinstance(p.module, nn.Embedding)}
    named = bool(_HEADS_IF_LAST.intersection(path)) or last.param.shape[0] in tables
    ends_sequence = isinstance(model, nn.Sequential) and len(path) == 1 and len(matrices) > 1
    return heads | {last.param} if ends_sequence or (named and not _in_block(last)) else heads


def _in_block(place: _Place) -> bool:
    """A layer in a numbered block is not the model's output, whatever its name or size."""
    return any(part.isdigit() for part in place.name.split(".")[:-2])


def _is_stack(place: _Place) -> bool:
    if place.param.ndim != 3 or _is_conv(place):
        return False
    return (
        place.label in ("gate_up_proj", "down_proj")
        or bool(_EXPERTS.search(f"{place.name} {type(place.module).__name__}"))
        or getattr(place.module, "num_experts", None) == place.param.shape[0]
    )


def _layout(place: _Place, stacked: bool) -> dict[str, Any]:
    layout: dict[str, Any] = {"stacked": True} if stacked else {}
    cut = None
    if place.label == "gate_up_proj" and (stacked or place.param.ndim == 2):
        cut = _gate_and_up(place)
    elif place.label in ("qkv", "qkv_proj", "c_attn", "in_proj_weight") and place.param.ndim == 2:
        cut = _query_key_value(place)
    if cut:
        layout["split_sizes"], layout["split_dim"] = cut
    return layout


def _matrix_shape(block: nn.Module, label: str) -> tuple[int, ...] | None:
    found = getattr(block, label, None)
    weight = getattr(found, "weight", found)
    return tuple(weight.shape[-2:]) if isinstance(weight, Tensor) else None


def _gate_and_up(place: _Place) -> tuple[tuple[int, ...], int] | None:
    if not getattr(place.block, "is_concatenated", True) or _is_a(place.block, r"\.GptOss"):
        return None  # gate and up alternate
    rows, cols = place.param.shape[-2:]
    # Only a linear layer says which way round it is stored. Otherwise down_proj's shape does.
    down = _matrix_shape(place.block, "down_proj")
    if rows % 2 == 0 and (isinstance(place.module, nn.Linear) or down == (cols, rows // 2)):
        return (rows // 2,) * 2, 0
    if cols % 2 == 0 and down == (cols // 2, rows):
        return (cols // 2,) * 2, 1
    return None


def _query_key_value(place: _Place) -> tuple[tuple[int, ...], int] | None:
    block: Any = place.block
    rows, cols = place.param.shape
    if _is_a(place.module, r"^transformers\..*\.Conv1D$"):  # GPT-2's; k and v in cross-attention
        return ((rows,) * (cols // rows), 1) if cols in (2 * rows, 3 * rows) else None
    if _is_a(block, r"^transformers.*\.(Phi3|Phi4Multimodal)\w*Attention$"):
        sizes = block.config.num_attention_heads, *[block.config.num_key_value_heads] * 2
        parts = tuple(heads * block.head_dim for heads in sizes)
        return (parts, 0) if sum(parts) == rows else None
    if _is_a(block, r"^transformers\..*\.GPTBigCodeAttention$") and block.multi_query:
        parts = block.embed_dim, block.kv_dim, block.kv_dim
        return (parts, 0) if sum(parts) == rows else None
    if _may_interleave(place):
        return None
    # Grouped queries can add up to three widths too, but then the output layer is not square.
    width = min(rows, cols)
    shapes = filter(None, (_matrix_shape(block, label) for label in _ATTENTION_OUTPUTS))
    outputs = [shape if rows > cols else shape[::-1] for shape in shapes]
    inputs = {shape[-1] for shape in outputs if shape[0] == width and shape[-1] < 3 * width}
    if inputs and width not in inputs:
        return None
    if rows == 3 * cols:
        return (cols,) * 3, 0
    if cols == 3 * rows and not isinstance(place.module, nn.Linear):
        return (rows,) * 3, 1
    return None


def _may_interleave(place: _Place) -> bool:
    """Whether q, k and v may alternate by head, under a name that usually means thirds."""
    if _is_a(place.block, "^transformers"):  # CodeGen, MiniMax and GPTBigCode do; no `qkv` does
        return place.label != "qkv"
    # timm's MaxViT says so, and LeViT's kin are the ones with a key_dim.
    return getattr(place.block, "head_first", False) or (
        _is_a(place.block, r"^timm\.") and hasattr(place.block, "key_dim")
    )
