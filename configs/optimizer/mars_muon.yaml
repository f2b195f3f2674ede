# MARS-M. Rows of an embedding are looked up, not multiplied, so orthogonalising does not suit them.
defaults:
  - mars
  - _self_

lr: 8e-3
mars_type: muon
embedding_mars_type: adamw
betas: [0.95, 0.99]
