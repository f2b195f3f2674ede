"""Refuses bad values and incompatible options before any rank is started."""

import importlib.util
import io
import math
import os
from typing import Any

import torch

from dist_mars.train.errors import TrainError
from dist_mars.train.settings.optimizers import check_options
from dist_mars.train.settings.schema import Config, GPTConfig, HFConfig, MarsConfig

SHARDED = ("sharded_backward", "sharded_reduce", "sharded")

# Keys that are null, or absent from the chosen group, are not checked against these tables.
CHOICES = {
    "device": ("auto", "cpu", "cuda"),
    "schedule.decay": ("cosine", "linear", "constant", "wsd"),
    "strategy.name": (*SHARDED, "ddp", "zero", "fsdp2"),
    "strategy.reduce_dtype": ("float32", "bfloat16"),
    "strategy.param_dtype": ("float32", "bfloat16"),
    "optimizer.state_dtype": ("float32", "bfloat16", "int8"),
    "data.token_dtype": ("uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"),
}
POSITIVE = (
    "nproc steps batch_size micro_batch_size max_skipped_in_a_row timeout_seconds log.every "
    "eval.sequences model.seq_len model.vocab_size model.layers model.heads model.width "
    "data.val_fraction optimizer.max_grad_norm optimizer.ns_steps strategy.replicas "
    "strategy.shard_size"
)
NOT_NEGATIVE = (
    "seed schedule.warmup_steps schedule.final_lr_factor eval.every checkpoint.every "
    "checkpoint.keep model.dropout optimizer.lr optimizer.eps optimizer.weight_decay "
    "schedule.decay_fraction"
)
BELOW_ONE = "data.val_fraction model.dropout"
# Far beyond any real run, and short of what overflows or takes hours to fail.
MAX_LAYERS = 10_000
AT_MOST = {
    "nproc": 1024,
    "optimizer.ns_steps": 99,
    "model.layers": MAX_LAYERS,
    "model.width timeout_seconds": 10**6,
    "batch_size model.seq_len model.vocab_size": 10**7,
    "steps schedule.warmup_steps micro_batch_size": 10**12,
    "schedule.decay_fraction": 1,
    "schedule.final_lr_factor": 1000,
}
MAX_OPTION = 1e30  # the kernels take the optimizer's numbers in fp32
FOLDERS = "run_dir init_from branch_from data.cache_dir"


def choose_strategy(cfg: Config) -> str:
    if cfg.strategy.name != "auto":
        return cfg.strategy.name
    if fsdp2_keys(cfg):
        return "fsdp2"
    if not isinstance(cfg.optimizer, MarsConfig):
        return "ddp"
    needs_whole_backward = cfg.optimizer.max_grad_norm is not None or cfg.optimizer.exact
    return "sharded_reduce" if needs_whole_backward else "sharded_backward"


def check_config(cfg: Config) -> None:
    _check_values(cfg)
    _check_strategy(cfg)
    check_options(cfg.optimizer)
    if isinstance(cfg.model, GPTConfig) and cfg.model.width % cfg.model.heads:
        raise TrainError(
            f"model.width={cfg.model.width} must be a multiple of model.heads={cfg.model.heads}"
        )
    if isinstance(cfg.model, HFConfig) and cfg.model.name is None:
        if cfg.model.pretrained:
            raise TrainError("model.pretrained=true needs a model.name to load the weights from")
        if "model_type" not in cfg.model.config:
            raise TrainError("without model.name, add +model.config.model_type=llama or another")
    if cfg.init_from is not None and cfg.branch_from is not None:
        raise TrainError("give init_from, for the weights alone, or branch_from, but not both")
    if cfg.device == "cuda" and not torch.cuda.is_available():
        raise TrainError("device=cuda, but torch sees no GPU")
    if cfg.log.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise TrainError("log.tensorboard needs: pip install tensorboard")
    try:
        io.TextIOWrapper(io.BytesIO(), cfg.data.encoding or "utf-8")
    except LookupError:
        raise TrainError(f"data.encoding={cfg.data.encoding} is not a text encoding") from None


def _check_values(cfg: Config) -> None:
    def require(keys: str, holds: Any, rule: str) -> None:
        for key in keys.split():
            value: Any = cfg
            for name in key.split("."):
                value = getattr(value, name, None)
            if value is not None and not holds(value):
                raise TrainError(f"{key}={value}: must be {rule}")

    require(POSITIVE, lambda value: 0 < value < math.inf, "above 0")
    require(NOT_NEGATIVE, lambda value: 0 <= value < math.inf, "0 or more")
    require(BELOW_ONE, lambda value: value < 1, "below 1")
    for keys, most in AT_MOST.items():
        require(keys, lambda value, most=most: value <= most, f"at most {most:,}")
    require("timeout_seconds", lambda value: value >= 1, "at least 1")
    for name, value in vars(cfg.optimizer).items():
        numbers = [x for x in (value if isinstance(value, list) else [value]) if type(x) is float]
        if any(MAX_OPTION < abs(x) < math.inf for x in numbers):
            raise TrainError(f"optimizer.{name}={value}: must be at most {MAX_OPTION}")
    require(FOLDERS, lambda path: os.path.expanduser(path)[:1] != "~", "in a known user's home")
    require("data.text_field", bool, "a field's name, or null to read files raw")
    require("seed", lambda value: value < 2**64, "below 2**64")
    require("optimizer.betas optimizer.betas_1d", lambda value: len(value) == 2, "two numbers")
    require("optimizer.ns_coefficients", lambda value: len(value) == 3, "three numbers")
    for key, choices in CHOICES.items():
        require(key, choices.__contains__, f"one of {', '.join(choices)}")


def fsdp2_keys(cfg: Config) -> list[str]:
    """Returns the keys in use that only FSDP2 supports."""
    used = {
        "strategy.replicas": cfg.strategy.replicas != 1,
        "strategy.cpu_offload": cfg.strategy.cpu_offload,
        "strategy.param_dtype": cfg.strategy.param_dtype not in (None, "float32"),
    }
    return [key for key in used if used[key]]


def _check_strategy(cfg: Config) -> None:
    name, optimizer = cfg.strategy.name, cfg.optimizer

    def refuse(what: str, why: str, instead: str) -> TrainError:
        return TrainError(f"strategy={name} cannot do {what}: {why}. Use strategy={instead}")

    if name != "fsdp2" and (keys := fsdp2_keys(cfg)):
        raise refuse(keys[0], "it is an option of FSDP2", "fsdp2")
    if not isinstance(optimizer, MarsConfig):
        if name in SHARDED:
            raise refuse(f"optimizer={optimizer.kind}", "it shards MARS only", "ddp or zero")
        if name == "fsdp2" and optimizer.kind == "muon":
            raise refuse("optimizer=muon", "torch's Muon needs whole matrices", "ddp or zero")
    elif optimizer.exact and name in ("sharded_backward", "zero"):
        raise refuse("optimizer.exact", "it cannot run the batch twice", "sharded_reduce")
    elif optimizer.max_grad_norm is not None and name == "sharded_backward":
        why = "it steps before the global norm is known"
        raise refuse("optimizer.max_grad_norm", why, "sharded_reduce")
    if cfg.strategy.reduce_dtype is not None and name in ("sharded", "ddp", "zero"):
        instead = "sharded_backward, sharded_reduce or fsdp2"
        raise refuse("strategy.reduce_dtype", "DDP itself reduces the gradients", instead)
    if name == "fsdp2" and cfg.strategy.compress:
        if cfg.strategy.replicas == 1 or not isinstance(optimizer, MarsConfig):
            raise TrainError(
                "with strategy=fsdp2, strategy.compress needs a MARS optimizer, and "
                "strategy.replicas of 2 or more to send between"
            )
    elif cfg.strategy.compress and cfg.strategy.reduce_dtype is not None:
        raise TrainError("strategy.compress sends gradients in 8 bits; drop strategy.reduce_dtype")
    for flag in "overlap_gather", "shard_size", *["compress"] * (name != "fsdp2"):
        if getattr(cfg.strategy, flag) and name not in ("sharded_backward", "sharded_reduce"):
            instead = "sharded_backward or sharded_reduce"
            raise refuse(f"strategy.{flag}", "it needs ShardedMars's hook", instead)
