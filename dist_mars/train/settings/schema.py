"""The types of the config. Values live in configs/, and docs/trainer.md says what they mean.

A default here is what runs did before the key existed: a stored run that lacks it gets that.
"""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class ModelConfig:
    kind: str
    tokenizer: str
    seq_len: int
    activation_checkpointing: bool = field(default=False, kw_only=True)
    find_unused_parameters: bool = field(default=False, kw_only=True)


@dataclass
class GPTConfig(ModelConfig):
    vocab_size: int
    layers: int
    heads: int
    width: int
    dropout: float


@dataclass
class HFConfig(ModelConfig):
    name: str | None
    pretrained: bool
    config: dict[str, Any] = field(default_factory=dict)


@dataclass
class CustomConfig(ModelConfig):
    _target_: str
    vocab_size: int = 256
    # The constructor's arguments. The user writes them beside `_target_`, as usual in Hydra.
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass
class DataConfig:
    path: str | None
    val_path: str | None
    val_fraction: float
    encoding: str | None
    cache_dir: str | None
    text_field: str | None = "text"
    token_dtype: str | None = None
    bos: bool = False


@dataclass
class OptimizerConfig:
    kind: str
    lr: float
    betas: list[float]
    eps: float
    weight_decay: float
    decay_embeddings: bool
    max_grad_norm: float | None
    skip_nonfinite: bool


@dataclass
class MuonConfig(OptimizerConfig):
    momentum: float
    nesterov: bool
    ns_steps: int
    ns_coefficients: list[float]


@dataclass
class MarsConfig(OptimizerConfig):
    gamma: float
    mars_type: str
    embedding_mars_type: str | None
    embedding_gamma: float | None
    auto_groups: bool
    split_fused: bool
    ns_steps: int
    ns_coefficients: list[float]
    cautious_decay: bool
    optimize_1d: bool
    lr_1d_factor: float
    betas_1d: list[float] | None
    weight_decay_1d: float | None
    caution: bool
    clip_threshold: float | None
    correct_first_step: bool
    amsgrad: bool
    foreach: bool | None
    fused: bool | None
    state_dtype: str | None
    exact: bool
    for_model: bool = False


@dataclass
class StrategyConfig:
    name: str
    reduce_dtype: str | None
    shard_grads: bool = True
    overlap_gather: bool = False
    compress: bool = False
    shard_size: int | None = None
    replicas: int = 1
    cpu_offload: bool = False
    param_dtype: str | None = None


@dataclass
class ScheduleConfig:
    warmup_steps: int
    decay: str
    decay_fraction: float
    final_lr_factor: float


@dataclass
class EvalConfig:
    every: int
    sequences: int


@dataclass
class CheckpointConfig:
    every: int
    keep: int


@dataclass
class LogConfig:
    every: int
    progress: bool
    tensorboard: bool


@dataclass
class Config:
    nproc: int | None
    device: str
    run_dir: str | None
    init_from: str | None
    branch_from: str | None
    seed: int
    steps: int
    batch_size: int
    micro_batch_size: int | None
    autocast: bool | None
    compile: bool
    max_skipped_in_a_row: int
    timeout_seconds: float
    schedule: ScheduleConfig
    eval: EvalConfig
    checkpoint: CheckpointConfig
    log: LogConfig
    model: ModelConfig
    data: DataConfig
    optimizer: OptimizerConfig
    strategy: StrategyConfig


# A group's `kind` decides which keys it has.
KINDS: dict[str, dict[str, type]] = {
    "model": {"gpt": GPTConfig, "hf": HFConfig, "custom": CustomConfig},
    "optimizer": {"mars": MarsConfig, "adamw": OptimizerConfig, "muon": MuonConfig},
}
