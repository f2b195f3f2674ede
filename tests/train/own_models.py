"""Classes as a user would write them, for `model._target_`."""

import torch
from torch import nn


class Bigram(nn.Module):
    def __init__(self, vocab_size, widths, penalty=None):
        super().__init__()
        width, inner = widths
        self.table = nn.Embedding(vocab_size, width)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, inner), nn.Tanh(), nn.Linear(inner, width))
            for _ in range(2)
        )
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("gain", torch.rand(width), persistent=False)
        self.penalty = penalty

    def forward(self, tokens):
        x = self.table(tokens.view(-1)).unflatten(0, tokens.shape) * self.gain
        for layer in self.layers:
            x = x + layer(x)
        logits = self.head(x)
        return logits if self.penalty is None else (logits, self.penalty * x.square().mean())


class Flat(nn.Embedding):
    def __init__(self, rows=256, columns=256, flatten=False):
        super().__init__(rows, columns)
        self.flatten = flatten

    def forward(self, tokens):
        return super().forward(tokens.flatten() if self.flatten else tokens)


class Unusual(nn.Module):
    """Has a table that is no `nn.Embedding`, and a head with more rows than there are tokens."""

    def __init__(self, vocab_size, seq_len):
        super().__init__()
        self.table = nn.Embedding(vocab_size, 2)
        self.pos = nn.Parameter(torch.randn(seq_len, 2))
        self.mix = nn.Linear(2, 2)
        self.head = nn.Linear(2, vocab_size + 1, bias=False)

    def forward(self, tokens):
        return self.head(self.mix(self.table(tokens) + self.pos).tanh())
