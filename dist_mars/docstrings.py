"""The help() text of the options and of the DDP hook's flags, shared by several docstrings."""

import textwrap
from collections.abc import Mapping
from typing import Any, TypeVar

from dist_mars.options import DEFAULTS

T = TypeVar("T")

OPTIONS = {
    "lr": "the learning rate, as a number or a tensor of one element",
    "betas": "the decay of the first and of the second moment",
    "eps": "added to the denominator",
    "weight_decay": "a step shrinks the weights by lr * weight_decay",
    "gamma": "the strength of MARS's correction; 0 turns it off",
    "mars_type": "adamw, lion, adamax, or a matrix type: shampoo, muon, normuon",
    "optimize_1d": "gives MARS to 1-D tensors too, which otherwise take AdamW",
    "lr_1d_factor": "a factor on lr for that AdamW",
    "betas_1d": "its betas; None is the constructor's betas",
    "caution": "moves only where the momentum and the gradient agree in sign",
    "weight_decay_1d": "the decay of 1-D tensors; None is weight_decay",
    "clip_threshold": "a limit on the norm of each tensor's corrected gradient, or None",
    "correct_first_step": "corrects step 1 against zero, as the paper's code does",
    "amsgrad": "divides by the largest second moment so far, as in torch's Adam",
    "maximize": "ascends the gradient",
    "decoupled_weight_decay": "False is L2 decay, as in torch's Adam",
    "max_grad_norm": "a limit on the norm of all gradients together, applied inside the step",
    "skip_nonfinite": "skips a tensor whose gradient has inf or NaN; with max_grad_norm, all",
    "foreach": "True takes torch's multi-tensor operations, and False the reference kernel",
    "fused": "True insists on the C++ or Triton kernel, which None takes where it can",
    "state_dtype": "torch.bfloat16 or torch.int8 for smaller state; None is fp32",
    "stacked": "the last two dimensions are a matrix, and those before them count matrices",
    "split_sizes": "cuts each matrix into parts, such as q, k and v, as torch.split does",
    "split_dim": "whether that cuts the rows (0) or the columns (1)",
    "ns_steps": "the matrix types' number of Newton-Schulz steps",
    "ns_coefficients": "the polynomial of those steps",
    "cautious_decay": "decays only where the update and the weight agree in sign",
    "keep_last_grad": "False saves a buffer; needs clip_threshold=None, and a matrix type, lion "
    "or gamma=0",
    "transposed": "a matrix is stored as (inputs, outputs), as in GPT-2's Conv1D",
    "capturable": "allows step() in a CUDA graph",
    "differentiable": "lets autograd run through the step",
    "exact": "the paper's form, which evaluates each batch twice; needs step(closure)",
}
FLAGS = {
    "step_in_backward (default False)": "steps each shard as it arrives, which rules out a "
    "global clip, GradScaler and exact",
    "reduce_dtype (default None)": "the type in which gradients travel, such as torch.bfloat16",
    "shard_grads (default True)": "leaves a rank only its shard of .grad, which is enough for "
    "norms, clips and elementwise changes; see gather_grads",
    "overlap_gather (default False)": "lets step() return while the new weights travel; see "
    "wait_for_weights",
    "compress (default False)": "sends gradients in 8 bits, with unbiased noise",
    "shard_size (default None)": "how many ranks share one replica of the state: all of them, or "
    "with compress the ranks of a node",
}


def documented(thing: T) -> T:
    """Expands a docstring's line that says {options}, {functional options} or {flags}."""
    ours = {f"{name} (default {DEFAULTS[name]!r})": text for name, text in OPTIONS.items()}
    functional = dict(list(ours.items())[:-3])
    lists = {"{options}": ours, "{functional options}": functional, "{flags}": FLAGS}
    lines = (thing.__doc__ or "").splitlines()
    target: Any = thing
    target.__doc__ = "\n".join(
        _format_list(lists[line.strip()], line.partition("{")[0]) if line.strip() in lists else line
        for line in lines
    )
    return thing


def _format_list(meanings: Mapping[str, str], indent: str) -> str:
    wrap = textwrap.TextWrapper(96, initial_indent=indent, subsequent_indent=indent + "    ")
    return "\n".join(wrap.fill(f"{name}: {text}.") for name, text in meanings.items())
