# Baseline: torch.optim.Muon for hidden matrices, and AdamW at the same rate for the rest.
defaults:
  - adamw
  - _self_

kind: muon
momentum: 0.95
nesterov: true
