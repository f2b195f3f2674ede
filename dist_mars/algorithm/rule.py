"""Resolves a group's options into the constants of one tensor's update. Scriptable."""

from typing import NamedTuple

import torch

from dist_mars.algorithm.preconditioners import is_elementwise
from dist_mars.algorithm.quantization import second_moment_floor
from dist_mars.options import Options


class Rule(NamedTuple):
    """The constants of one tensor's update, with the 1-D fallback already resolved."""

    kind: str  # a mars_type
    corrected: bool  # against a last_grad; False for the 1-D fallback and for keep_last_grad=False
    single_buffer: bool  # the state has `momentum` = m - grad_share * g, in place of `exp_avg`
    correct_first_step: bool
    caution: bool
    cautious_decay: bool
    amsgrad: bool
    skip_nonfinite: bool
    sign: float
    k: float  # the corrected gradient is c = g + k * (g - last_grad)
    grad_share: float  # gamma with single-buffer momentum, else 0
    clip: float  # inf for no clip
    beta1: float
    beta2: float
    eps: float
    floor: float  # of an 8-bit second moment; see second_moment_floor
    l2: float
    decay: float
    lr: float


def make_rule(o: Options, is_matrix: bool) -> Rule:
    """Returns the rule for a tensor. `is_matrix` means that it has at least two dimensions."""
    corrected = is_matrix or o.optimize_1d
    kind, betas, lr, decay, clip = o.mars_type, o.betas, o.lr, o.weight_decay, float("inf")
    # TorchScript narrows an Optional only once it is a local variable.
    threshold, betas_1d, decay_1d = o.clip_threshold, o.betas_1d, o.weight_decay_1d
    if corrected:
        if threshold is not None:
            clip = threshold
        if not is_matrix and not is_elementwise(kind):
            kind = "adamw"
    else:
        kind, lr = "adamw", lr * o.lr_1d_factor
        if betas_1d is not None:
            betas = betas_1d
        if decay_1d is not None:
            decay = decay_1d
    single_buffer = not o.keep_last_grad and kind not in ["adamw", "adamax"]
    needs_last_grad = clip < float("inf") or (corrected and not single_buffer and o.gamma > 0)
    if not o.keep_last_grad and needs_last_grad:  # options.py checks this, except in TorchScript
        raise ValueError("keep_last_grad=False needs clip_threshold=None, and gamma=0 for adamw")
    state_dtype, floor = o.state_dtype, 0.0
    if state_dtype is not None and state_dtype == torch.int8:
        floor = second_moment_floor(kind, betas[0], betas[1])
    return Rule(
        kind=kind,
        corrected=corrected and o.keep_last_grad,
        single_buffer=single_buffer,
        correct_first_step=o.correct_first_step,
        caution=o.caution,
        cautious_decay=o.cautious_decay,
        amsgrad=o.amsgrad and kind == "adamw",
        skip_nonfinite=o.skip_nonfinite,
        sign=-1.0 if o.maximize else 1.0,
        k=o.gamma * betas[0] / (1.0 - betas[0]) if corrected else 0.0,
        grad_share=o.gamma if single_buffer else 0.0,
        clip=clip,
        beta1=betas[0],
        beta2=betas[1],
        eps=o.eps,
        floor=floor,
        l2=0.0 if o.decoupled_weight_decay else decay,
        decay=decay if o.decoupled_weight_decay else 0.0,
        lr=lr,
    )


# A placeholder for callers that only measure gradients or try out a kernel.
PLACEHOLDER_RULE = Rule._make(["lion", *[0] * (len(Rule._fields) - 1)])._replace(clip=1.0)
