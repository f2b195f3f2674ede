# Baseline: torch.optim.Muon for hidden matrices, and AdamW at the same rate for the rest.
defaults:
  - adamw
  - _self_

kind: muon
lr: 8e-3
momentum: 0.95
nesterov: true
