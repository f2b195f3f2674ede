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


class Unmasked(nn.Sequential):
    """Attends to every token. With `zero_head`, its first logits do not show that."""

    def __init__(self, zero_head=False):
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        super().__init__(nn.Embedding(256, 8), layer, nn.Linear(8, 256))
        if zero_head:
            nn.init.zeros_(self[2].weight)


class Noisy(nn.Embedding):
    def __init__(self):
        super().__init__(256, 256)
        self.bias = nn.Parameter(torch.zeros(256))

    def forward(self, tokens):
        return nn.functional.dropout(super().forward(tokens)) + self.bias


class Note:
    pass


class Remembering(nn.Embedding):
    """Has extra state that grows with each pass, and that the logits depend on."""

    def __init__(self, note=False):
        super().__init__(256, 256)
        self.extra = {"firsts": torch.zeros(0), "passes": {}, "note": Note() if note else None}

    def forward(self, tokens):
        if self.training:
            self.extra["firsts"] = torch.cat([self.extra["firsts"], tokens[0, :1]])
            self.extra["passes"][len(self.extra["passes"])] = [torch.ones(1)]
        scale = self.extra["firsts"].sum() / 999 + sum(self.extra["passes"])
        return super().forward(tokens) / (1 + scale)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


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
