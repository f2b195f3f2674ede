# The MARS paper's settings for GPT-2 small.
defaults:
  - mars
  - _self_

lr: 6e-3
betas: [0.95, 0.99]
gamma: 0.025
weight_decay: 0.01
lr_1d_factor: 0.5
betas_1d: [0.9, 0.95]
weight_decay_1d: 0.1
max_grad_norm: 1.0
correct_first_step: true
