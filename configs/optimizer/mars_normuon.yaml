# Mars.for_model. The betas and gamma are the hidden matrices'; the rest takes plain AdamW.
defaults:
  - mars
  - _self_

for_model: true
auto_groups: true
mars_type: normuon
lr: 0.016
betas: [0.9, 0.95]
gamma: 0.4
weight_decay: 0.1
decay_embeddings: false
clip_threshold: null
max_grad_norm: 1.0
