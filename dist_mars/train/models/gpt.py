"""GPT-2's architecture without biases."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dist_mars.train.settings.schema import GPTConfig


class ResidualWriter(nn.Linear):
    """Adds to the residual stream, and starts smaller so that depth adds no variance."""


class Block(nn.Module):
    def __init__(self, cfg: GPTConfig) -> None:
        super().__init__()
        self.heads = cfg.heads
        self.attention_norm = nn.LayerNorm(cfg.width, bias=False)
        self.qkv = nn.Linear(cfg.width, 3 * cfg.width, bias=False)
        self.attention_out = ResidualWriter(cfg.width, cfg.width, bias=False)
        self.mlp_norm = nn.LayerNorm(cfg.width, bias=False)
        self.mlp_in = nn.Linear(cfg.width, 4 * cfg.width, bias=False)
        self.mlp_out = ResidualWriter(4 * cfg.width, cfg.width, bias=False)
        self.dropout = nn.Dropout(cfg.dropout)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        dropout = self.dropout.p if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        x = x + self.dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)))))


class GPT(nn.Module):
    """Maps tokens `(batch, time)` to logits `(batch, time, vocab_size)`."""

    def __init__(self, cfg: GPTConfig) -> None:
        super().__init__()
        self.tokens = nn.Embedding(cfg.vocab_size, cfg.width)
        self.positions = nn.Embedding(cfg.seq_len, cfg.width)
        self.dropout = nn.Dropout(cfg.dropout)
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.layers))
        self.norm = nn.LayerNorm(cfg.width, bias=False)
        self.head = nn.Linear(cfg.width, cfg.vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        self.apply(self._init_weights)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.LayerNorm):
            module.reset_parameters()
        elif isinstance(module, nn.Embedding | nn.Linear):
            writers = 2 * len(self.blocks) if isinstance(module, ResidualWriter) else 1
            nn.init.normal_(module.weight, std=0.02 / math.sqrt(writers))

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.dropout(self.tokens(tokens) + self.positions(places))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
