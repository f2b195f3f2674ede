"""How a weight holds its matrices: fused, stacked or transposed."""

import re
from typing import Any

from torch import Tensor, nn

from dist_mars.groups.places import Place, is_a

_EXPERTS = re.compile(r"[Ee]xpert|Mo[Ee]|MOE|(\b|_)moe")
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "proj", "c_proj", "wo", "o", "out", "to_out", "dense")


def is_stack(place: Place) -> bool:
    if place.param.ndim != 3 or place.is_conv:
        return False
    return (
        place.label in ("gate_up_proj", "down_proj")
        or bool(_EXPERTS.search(f"{place.name} {type(place.module).__name__}"))
        or getattr(place.module, "num_experts", None) == place.param.shape[0]
    )


def layout_of(place: Place, stacked: bool) -> dict[str, Any]:
    layout: dict[str, Any] = {"stacked": True} if stacked else {}
    cut = None
    if place.label == "gate_up_proj" and (stacked or place.param.ndim == 2):
        cut = _gate_and_up(place)
    elif place.label in ("qkv", "qkv_proj", "c_attn", "in_proj_weight") and place.param.ndim == 2:
        cut = _query_key_value(place)
    if cut:
        layout["split_sizes"], layout["split_dim"] = cut
    return layout


def is_transposed(place: Place) -> bool:
    """Whether its matrices are stored as (inputs, outputs)."""
    if place.is_linear or place.is_conv:
        return place.has_inputs_first
    if place.label in ("gate_up_proj", "down_proj"):
        rows, cols = _matrix_shape(place.owner, "gate_up_proj") or (0, 0)
        if cols and _matrix_shape(place.owner, "down_proj") == (cols // 2, rows):
            return True
    # transformers' experts say so. Otherwise, the parts of a fused weight lie along its outputs.
    said = getattr(place.module, "is_transposed", False) is True
    return said or layout_of(place, stacked=False).get("split_dim") == 1


def _matrix_shape(block: nn.Module, label: str) -> tuple[int, ...] | None:
    found = getattr(block, label, None)
    weight = getattr(found, "weight", found)
    return tuple(weight.shape[-2:]) if isinstance(weight, Tensor) else None


def _gate_and_up(place: Place) -> tuple[tuple[int, ...], int] | None:
    if not getattr(place.owner, "is_concatenated", True) or is_a(place.owner, r"\.GptOss"):
        return None  # gate and up alternate
    rows, cols = place.param.shape[-2:]
    # Only a linear layer says which way round it is stored. Otherwise down_proj's shape does.
    down = _matrix_shape(place.owner, "down_proj")
    if rows % 2 == 0 and (isinstance(place.module, nn.Linear) or down == (cols, rows // 2)):
        return (rows // 2,) * 2, 0
    if cols % 2 == 0 and down == (cols // 2, rows):
        return (cols // 2,) * 2, 1
    return None


def _query_key_value(place: Place) -> tuple[tuple[int, ...], int] | None:
    block: Any = place.owner
    rows, cols = place.param.shape
    if place.is_gpt2_linear:  # k and v in cross-attention
        return ((rows,) * (cols // rows), 1) if cols in (2 * rows, 3 * rows) else None
    if is_a(block, r"^transformers.*\.(Phi3|Phi4Multimodal)\w*Attention$"):
        sizes = block.config.num_attention_heads, *[block.config.num_key_value_heads] * 2
        parts = tuple(heads * block.head_dim for heads in sizes)
        return (parts, 0) if sum(parts) == rows else None
    if is_a(block, r"^transformers\..*\.GPTBigCodeAttention$") and block.multi_query:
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


def _may_interleave(place: Place) -> bool:
    """Whether q, k and v may alternate by head, under a name that usually means thirds."""
    if is_a(place.owner, "^transformers"):  # CodeGen, MiniMax and GPTBigCode do; no `qkv` does
        return place.label != "qkv"
    # timm's MaxViT says so, and LeViT's kin are the ones with a key_dim.
    return getattr(place.owner, "head_first", False) or (
        is_a(place.owner, r"^timm\.") and hasattr(place.owner, "key_dim")
    )
