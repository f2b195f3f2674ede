"""Decides which tensors are embeddings, and which are hidden matrices.

The model's structure decides where it can. A name can only move a tensor to AdamW, which suits
any tensor.
"""

import re
from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn

from dist_mars.groups.param_info import ParamInfo, children, is_a, is_vector

_EMBEDDING = re.compile(
    r"(^|_)(emb\w*|pos|position\w*|tokens?|table|bias\w*|wte|wpe|A_log)(_|\d*$)"
)
_MATRIX = re.compile(r"weight|proj|kernel|matrix|expert|lora|qkv|attn|(^|_)w[a-z]?\d*(_|$)", re.I)
_HEAD = re.compile(r"(\w+_)?heads?|head_dist|classifiers?|score|qa_outputs|embed_out|unembed")
_HEAD_IF_LAST = re.compile(r"fc|output|output_layer|to_logits")
_NO_TRUNK = re.compile(rf"{_HEAD.pattern}|(\w+_)?embed(s|dings?)?")


def is_embedding_or_vector(info: ParamInfo) -> bool:
    """Returns whether the tensor is looked up or applied elementwise, whatever its shape."""
    module = info.module
    if info.param.ndim < 2 or isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return True
    if info.is_linear or info.is_conv:
        return False
    named = _EMBEDDING.search(info.label) or re.search(r"norm\.\w+$", info.name)
    if named or is_vector(info.param) or is_a(module, "(Norm|Embedding)$"):
        return True
    # In a module that has Linear layers, a bare 2-D parameter is taken for an embedding.
    has_layers = any(isinstance(child, nn.Linear) for child in children(module).values())
    is_unnamed = info.is_bare and not _MATRIX.search(info.label)
    return has_layers and info.param.ndim == 2 and is_unnamed


def is_unknown(info: ParamInfo) -> bool:
    """Returns whether nothing says what a bare tensor is, if it is no hidden matrix."""
    is_named = _EMBEDDING.search(info.label) or _HEAD.fullmatch(info.label) or _is_in_head(info)
    is_layer = info.is_conv or is_a(info.module, "(Norm|Embedding)$")
    return info.is_bare and not (is_named or is_layer or is_vector(info.param))


def hidden_matrices(model: nn.Module, infos: list[ParamInfo], stacks: set[Tensor]) -> set[Tensor]:
    """Returns the matrices in the repeated blocks or, without blocks, those of inner layers."""
    weights = [p for p in infos if not is_embedding_or_vector(p)]
    blocks = _blocks(model)
    inside = [p for p in weights if not blocks.isdisjoint(_prefixes(p.name))]
    # The blocks count as the model's trunk only if they hold at least half of its weights.
    if inside and 2 * len(inside) >= sum(not _is_in_head(p) for p in weights):
        ends = _unique_output(weights)
    else:
        inside, ends = weights, _outputs(model, infos, weights)
    names = {p.name for p in inside if _is_matrix(p, stacks) and not _HEAD.fullmatch(p.label)}
    names -= {p.name for p in ends + _stem(weights)}
    # A tied weight must be hidden everywhere that it is used.
    return {p.param for p in infos} - {p.param for p in infos if p.name not in names}


def _prefixes(name: str) -> Iterator[str]:
    return (name[: dot.end()] for dot in re.finditer(r"\.", name))


def _blocks(model: nn.Module) -> set[str]:
    """Returns the prefixes of the blocks: numbered compound modules that are listed or repeated."""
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


def _is_matrix(info: ParamInfo, stacks: set[Tensor]) -> bool:
    shape = info.param.shape
    if re.search(r"(^|\.)patch_embed", info.name):  # some models have one in each stage
        return False
    if info.is_conv:
        # A depthwise filter sees one channel, and orthogonalising would mix unrelated ones.
        depthwise = shape[1] == 1 and getattr(info.module, "groups", 1) > 1
        return not depthwise and min(_widths(info)[1], shape[0], shape[1:].numel()) > 1
    # Of any other tensor with more dimensions, we cannot tell which make the matrix.
    return min(shape) > 1 if len(shape) == 2 else info.param in stacks


def _widths(info: ParamInfo) -> tuple[int, int]:
    """Returns a layer's numbers of input and output features."""
    rows, cols = info.param.shape[:2]
    cols *= getattr(info.module, "groups", 1) if info.is_conv else 1
    return (rows, cols) if info.has_inputs_first else (cols, rows)


def _is_in_head(info: ParamInfo) -> bool:
    return any(map(_HEAD.fullmatch, info.name.split(".")[:-1]))


def _stem(weights: list[ParamInfo]) -> list[ParamInfo]:
    """Returns the first layer if it is a widening convolution, which embeds pixels or samples."""
    if len(weights) < 2 or not weights[0].is_conv:
        return []
    reads, writes = _widths(weights[0])
    return weights[:1] if reads < writes else []


def _unique_output(weights: list[ParamInfo]) -> list[ParamInfo]:
    """Returns the last layer if its output width is unique: an output layer in the last block."""
    *others, last = weights
    if not others or not (last.is_linear or last.is_conv):
        return []
    widths = {size for p in others for size in (*p.param.shape, *_widths(p))}
    return [] if _widths(last)[1] in widths else [last]


def _outputs(model: nn.Module, infos: list[ParamInfo], weights: list[ParamInfo]) -> list[ParamInfo]:
    """Returns the output layers of a model without blocks, which may itself be one block."""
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
    tokens = {p.param.shape[0] for p in infos if isinstance(p.module, nn.Embedding)}
    named = _is_in_head(last) or any(map(_HEAD_IF_LAST.fullmatch, last.name.split(".")))
    # A block's last layer returns to a width that the block reads.
    ends = len(layers) > 1 and (writes not in read or (last.is_conv and writes < reads))
    if last.owner is model and isinstance(model, nn.Sequential):
        ends = sum(p.param.ndim > 1 for p in infos) > 1
    return [*outputs, last] if named or ends or writes in tokens else outputs
