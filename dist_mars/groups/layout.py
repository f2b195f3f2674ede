"""Detects how a weight holds its matrices: fused, stacked or transposed."""

import re
from typing import Any

from torch import Tensor, nn

from dist_mars.groups.param_info import ParamInfo, is_a
from dist_mars.groups.roles import is_embedding_or_vector

_EXPERTS = re.compile(r"[Ee]xpert|Mo[Ee]|MOE|(\b|_)moe")
_BANK = re.compile(r"bank|proj|qkv|attn|mlp|ffn|fc|matri|weight|(^|_)w[a-z]?\d*(_|$)", re.I)
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "proj", "c_proj", "wo", "o", "out", "to_out", "dense")


def is_stack(info: ParamInfo) -> bool:
    if info.param.ndim != 3 or info.is_conv:
        return False
    return (
        info.label in ("gate_up_proj", "down_proj")
        or bool(_EXPERTS.search(f"{info.name} {type(info.module).__name__}"))
        or getattr(info.module, "num_experts", None) == info.param.shape[0]
        or is_bank(info)
    )


def is_bank(info: ParamInfo) -> bool:
    """Returns whether a bare tensor holds several layers' matrices, as (count, out, in)."""
    if info.param.ndim != 3 or not info.is_bare or is_embedding_or_vector(info):
        return False
    count, *sides = info.param.shape
    is_named = _BANK.search(info.label) and not re.search(
        "conv|filter|head|codebook", info.name, re.I
    )
    # A filter of (out, in, width) has a short last side, and seldom more inputs than outputs.
    return bool(is_named) and min(sides) >= 16 and 1 < count <= max(sides)


def layout_of(info: ParamInfo, stacked: bool) -> dict[str, Any]:
    layout: dict[str, Any] = {"stacked": True} if stacked else {}
    split = None
    if info.label == "gate_up_proj" and (stacked or info.param.ndim == 2):
        split = _split_gate_up(info)
    elif info.label in ("qkv", "qkv_proj", "c_attn", "in_proj_weight") and info.param.ndim == 2:
        split = _split_qkv(info)
    if split:
        layout["split_sizes"], layout["split_dim"] = split
    return layout


def is_transposed(info: ParamInfo) -> bool:
    """Returns whether the weight's matrices are stored as (inputs, outputs)."""
    if info.is_linear or info.is_conv:
        return info.has_inputs_first
    if info.label in ("gate_up_proj", "down_proj"):
        rows, cols = _matrix_shape(info.owner, "gate_up_proj") or (0, 0)
        if cols and _matrix_shape(info.owner, "down_proj") == (cols // 2, rows):
            return True
    # transformers' experts have a flag. Otherwise, a fused weight is split along its outputs.
    said = getattr(info.module, "is_transposed", False) is True
    return said or layout_of(info, stacked=False).get("split_dim") == 1


def _matrix_shape(block: nn.Module, label: str) -> tuple[int, ...] | None:
    found = getattr(block, label, None)
    weight = getattr(found, "weight", found)
    return tuple(weight.shape[-2:]) if isinstance(weight, Tensor) else None


def _split_gate_up(info: ParamInfo) -> tuple[tuple[int, ...], int] | None:
    if not getattr(info.owner, "is_concatenated", True) or is_a(info.owner, r"\.GptOss"):
        return None  # gate and up alternate
    rows, cols = info.param.shape[-2:]
    # Only a linear layer says which way round it is stored. Otherwise down_proj's shape does.
    down = _matrix_shape(info.owner, "down_proj")
    if rows % 2 == 0 and (isinstance(info.module, nn.Linear) or down == (cols, rows // 2)):
        return (rows // 2,) * 2, 0
    if cols % 2 == 0 and down == (cols // 2, rows):
        return (cols // 2,) * 2, 1
    return None


def _split_qkv(info: ParamInfo) -> tuple[tuple[int, ...], int] | None:
    block: Any = info.owner
    rows, cols = info.param.shape
    if info.is_gpt2_linear:  # k and v in cross-attention
        return ((rows,) * (cols // rows), 1) if cols in (2 * rows, 3 * rows) else None
    if is_a(block, r"^transformers.*\.(Phi3|Phi4Multimodal)\w*Attention$"):
        sizes = block.config.num_attention_heads, *[block.config.num_key_value_heads] * 2
        parts = tuple(heads * block.head_dim for heads in sizes)
        return (parts, 0) if sum(parts) == rows else None
    if is_a(block, r"^transformers\..*\.GPTBigCodeAttention$") and block.multi_query:
        parts = block.embed_dim, block.kv_dim, block.kv_dim
        return (parts, 0) if sum(parts) == rows else None
    if _may_interleave(info):
        return None
    # A grouped-query weight can be 3 * width long too, but then the output layer is not square.
    width = min(rows, cols)
    shapes = filter(None, (_matrix_shape(block, label) for label in _ATTENTION_OUTPUTS))
    outputs = [shape if rows > cols else shape[::-1] for shape in shapes]
    inputs = {shape[-1] for shape in outputs if shape[0] == width and shape[-1] < 3 * width}
    if inputs and width not in inputs:
        return None
    if rows == 3 * cols:
        return (cols,) * 3, 0
    if cols == 3 * rows and not isinstance(info.module, nn.Linear):
        return (rows,) * 3, 1
    return None


def _may_interleave(info: ParamInfo) -> bool:
    """Returns whether q, k and v may alternate by head, rather than lie in three blocks."""
    if is_a(info.owner, "^transformers"):  # CodeGen, MiniMax and GPTBigCode do; no `qkv` does
        return info.label != "qkv"
    # In timm, MaxViT has a flag for it, and LeViT-style attention, which does it, has a key_dim.
    return getattr(info.owner, "head_first", False) or (
        is_a(info.owner, r"^timm\.") and hasattr(info.owner, "key_dim")
    )
