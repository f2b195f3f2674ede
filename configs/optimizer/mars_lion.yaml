defaults:
  - mars
  - _self_

mars_type: lion
# A sign moves every weight by the full rate, so the rate is lower and the decay higher.
lr: 7.5e-4
weight_decay: 0.04
