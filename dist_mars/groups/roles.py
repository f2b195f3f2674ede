"""Which tensors are tables, and which are hidden matrices.

The model's structure decides where it can. Names only take the matrix rule away, since AdamW
suits any tensor.
"""

import re
from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn

from dist_mars.groups.places import Place, children, is_a, is_vector

_TABLE = re.compile(r"(^|_)(emb\w*|pos|position\w*|tokens?|table|bias\w*|wte|wpe|A_log)(_|\d*$)")
_MATRIX = re.compile(r"weight|proj|kernel|matrix|expert|lora|qkv|attn|(^|_)w[a-z]?\d*(_|$)", re.I)
_HEAD = re.compile(r"(\w+_)?heads?|head_dist|classifiers?|score|qa_outputs|embed_out|unembed")
_HEAD_IF_LAST = re.compile(r"fc|output|output_layer|to_logits")
_NO_TRUNK = re.compile(rf"{_HEAD.pattern}|(\w+_)?embed(s|dings?)?")


def is_table_or_vector(place: Place) -> bool:
    """Whether it is looked up, added or multiplied in elementwise, whatever its shape."""
    module = place.module
    if place.param.ndim < 2 or isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return True
    if place.is_linear or place.is_conv:
        return False
    named = _TABLE.search(place.label) or re.search(r"norm\.\w+$", place.name)
    if named or is_vector(place.param) or is_a(module, "(Norm|Embedding)$"):
        return True
    # A module that has layers for its products keeps its tables as bare parameters.
    has_layers = any(isinstance(child, nn.Linear) for child in children(module).values())
    is_unnamed = place.is_bare and not _MATRIX.search(place.label)
    return has_layers and place.param.ndim == 2 and is_unnamed


def hidden_matrices(model: nn.Module, places: list[Place], stacks: set[Tensor]) -> set[Tensor]:
    """Those inside the repeated blocks or, in a model without any, the inner layers'."""
    weights = [p for p in places if not is_table_or_vector(p)]
    blocks = _blocks(model)
    inside = [p for p in weights if not blocks.isdisjoint(_prefixes(p.name))]
    # A few repeated parts on the side do not make a trunk.
    if inside and 2 * len(inside) >= sum(not _is_in_head(p) for p in weights):
        ends = _unique_output(weights)
    else:
        inside, ends = weights, _outputs(model, places, weights)
    names = {p.name for p in inside if _is_matrix(p, stacks) and not _HEAD.fullmatch(p.label)}
    names -= {p.name for p in ends + _stem(weights)}
    # A tied weight must be hidden in each of its places.
    return {p.param for p in places} - {p.param for p in places if p.name not in names}


def _prefixes(name: str) -> Iterator[str]:
    return (name[: dot.end()] for dot in re.finditer(r"\.", name))


def _blocks(model: nn.Module) -> set[str]:
    """The prefixes of the numbered modules of several parts that are listed, or repeated."""
    found = list(_numbered(model, ""))
    counts = Counter(kind for _, kind, _ in found)
    return {prefix for prefix, kind, listed in found if listed or counts[kind] > 1}


def _numbered(module: nn.Module, prefix: str) -> Iterator[tuple[str, str, bool]]:
    members = children(module)
    # The members of an nn.Sequential may as well be a stem, a trunk and a head.
    is_list = len(members) == 1 or not isinstance(module, nn.Sequential)
    for name, child in members.items():
        if _NO_TRUNK.fullmatch(name) or hasattr(type(child), "weight"):  # a layer in a wrapper
            continue
        own = sum(not is_vector(p) for p in child.parameters(recurse=False))
        has_parts = own > 1 or sum(not is_vector(p) for p in child.parameters()) > own
        if has_parts and re.search(r"\d", name):
            kind = type(child).__name__.removeprefix("FSDP")
            yield f"{prefix}{name}.", kind, is_list and name.isdigit()
        yield from _numbered(child, f"{prefix}{name}.")


def _is_matrix(place: Place, stacks: set[Tensor]) -> bool:
    shape = place.param.shape
    if re.search(r"(^|\.)patch_embed", place.name):  # some models have one in each stage
        return False
    if place.is_conv:
        # A depthwise filter sees one channel, and orthogonalising would mix unrelated ones.
        depthwise = shape[1] == 1 and getattr(place.module, "groups", 1) > 1
        return not depthwise and min(_widths(place)[1], shape[0], shape[1:].numel()) > 1
    # Of any other tensor with more dimensions, we cannot tell which make the matrix.
    return min(shape) > 1 if len(shape) == 2 else place.param in stacks


def _widths(place: Place) -> tuple[int, int]:
    """How many features a layer reads, and how many it writes."""
    rows, cols = place.param.shape[:2]
    cols *= getattr(place.module, "groups", 1) if place.is_conv else 1
    return (rows, cols) if place.has_inputs_first else (cols, rows)


def _is_in_head(place: Place) -> bool:
    return any(map(_HEAD.fullmatch, place.name.split(".")[:-1]))


def _stem(weights: list[Place]) -> list[Place]:
    """A first convolution that widens its input embeds pixels or samples."""
    if len(weights) < 2 or not weights[0].is_conv:
        return []
    reads, writes = _widths(weights[0])
    return weights[:1] if reads < writes else []


def _unique_output(weights: list[Place]) -> list[Place]:
    """The last block may hold the output layer, which then has a width that nothing else has."""
    *others, last = weights
    if not others or not (last.is_linear or last.is_conv):
        return []
    widths = {size for p in others for size in (*p.param.shape, *_widths(p))}
    return [] if _widths(last)[1] in widths else [last]


def _outputs(model: nn.Module, places: list[Place], weights: list[Place]) -> list[Place]:
    """The output layers of a model without blocks, which may itself be one block."""
    layers = [p for p in weights if p.is_linear or p.is_conv]
    # A model's parts, such as an actor and a critic, may each end in one.
    parts = {p.name.partition(".")[0]: p for p in layers}
    read = {_widths(p)[0] for p in weights}
    outputs = [p for name, p in parts.items() if _HEAD.fullmatch(name)]
    outputs += [
        p
        for p in parts.values()
        if isinstance(p.owner, nn.Sequential) and p.owner is not model
        if p.is_linear and _widths(p)[1] not in read
    ]
    if not layers or any(_HEAD.fullmatch(p.label) for p in layers):
        return outputs
    last = layers[-1]
    reads, writes = _widths(last)
    tokens = {p.param.shape[0] for p in places if isinstance(p.module, nn.Embedding)}
    named = _is_in_head(last) or any(map(_HEAD_IF_LAST.fullmatch, last.name.split(".")))
    # A block's last layer returns to a width that the block reads.
    ends = len(layers) > 1 and (writes not in read or (last.is_conv and writes < reads))
    if last.owner is model and isinstance(model, nn.Sequential):
        ends = sum(p.param.ndim > 1 for p in places) > 1
    return [*outputs, last] if named or ends or writes in tokens else outputs
