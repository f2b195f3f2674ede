"""Builds the model that the config names, as far as that can go before it is sharded."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dist_mars.train.errors import TrainError
from dist_mars.train.models.causal import check_causal, probe_tokens, randomize_zeros
from dist_mars.train.models.custom import build_custom
from dist_mars.train.models.gpt import GPT
from dist_mars.train.models.huggingface import HuggingFaceLM
from dist_mars.train.models.weights import init_weights
from dist_mars.train.settings.schema import Config, CustomConfig, GPTConfig, HFConfig


@dataclass
class Blueprint:
    """A model that may be on the meta device. Once it is allocated, `initialize` fills it."""

    model: nn.Module
    vocab_size: int
    initialize: Callable[[torch.device], None]


def build_model(cfg: Config, strict: bool = True) -> Blueprint:
    """Builds the configured model. `strict` refuses pretrained weights that do not fit it."""
    torch.manual_seed(cfg.seed)
    if isinstance(cfg.model, HFConfig):
        lm = HuggingFaceLM(cfg.model, sharded=cfg.strategy.name == "fsdp2", strict=strict)
        built = Blueprint(lm, lm.vocab_size, partial(lm.initialize, cfg.seed))
    elif isinstance(cfg.model, CustomConfig):
        own = build_custom(cfg.model)
        built = Blueprint(own, cfg.model.vocab_size, partial(_probe, own, cfg.model, cfg.autocast))
    else:
        assert isinstance(cfg.model, GPTConfig)
        with torch.device("meta"):
            gpt = GPT(cfg.model)
        built = Blueprint(gpt, cfg.model.vocab_size, lambda device: init_weights(gpt, cfg.seed))
    if cfg.model.activation_checkpointing and not blocks(built.model):
        raise TrainError(
            "model.activation_checkpointing needs the model's layers in an nn.ModuleList"
        )
    return built


@torch.no_grad()
def _probe(model: nn.Module, cfg: CustomConfig, bf16: bool | None, device: torch.device) -> None:
    """Checks that a user's model is causal. It may run only at its own length, device and dtype."""
    tokens = probe_tokens(cfg.vocab_size, cfg.seq_len, device)
    with randomize_zeros(model), torch.autocast(device.type, torch.bfloat16, bool(bf16)):
        logits, _ = logits_and_aux_loss(model.eval()(tokens), tokens)
    check_causal(logits, f"model._target_={cfg._target_}")


def blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the layers that repeat: the members of the largest list of modules."""
    stacks: list[list[nn.Module]] = [[]]
    for module in model.modules():
        members = list(module.children())
        alike = len(set(map(type, members))) == 1
        if isinstance(module, nn.ModuleList) or (isinstance(module, nn.Sequential) and alike):
            # A mere container is never called, so wrapping its forward would do nothing.
            stacks.append([m for m in members if type(m).forward is not nn.Module.forward])
    return max(stacks, key=lambda stack: sum(p.numel() for m in stack for p in m.parameters()))


def untied_blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the blocks that share no parameter with the rest of the model."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [block for block in blocks(model) if uses(block).items() <= everywhere.items()]


def logits_and_aux_loss(output: Any, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns the logits and the auxiliary loss, if any, from a model's output."""
    if hasattr(output, "logits"):
        output = output.logits, getattr(output, "aux_loss", None)
    logits, aux = output if isinstance(output, tuple) and len(output) == 2 else (output, None)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != tokens.shape:
        got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise TrainError(
            f"for tokens of shape {tuple(tokens.shape)} the model must return logits with one "
            f"more dimension, or (logits, aux_loss), but it returned {got}"
        )
    if aux is not None and not (isinstance(aux, Tensor) and aux.numel() == 1):
        raise TrainError("what the model returns beside its logits must be one loss, or None")
    return logits, None if aux is None else aux.reshape(())


def compile_and_checkpoint(model: nn.Module, cfg: Config) -> None:
    """Compiles and checkpoints each block's `forward`. A wrapper would rename the parameters."""
    # Block by block, the code is compiled once and the collectives stay between graphs.
    for block in blocks(model) or [model]:
        if cfg.compile:
            block.forward = torch.compile(block.forward)
        # Checkpoint outside compile: the other way, a graph break leaves the block uncompiled.
        if cfg.model.activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
