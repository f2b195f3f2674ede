kind: mars
lr: 3e-3
betas: [0.9, 0.99]
eps: 1e-8
weight_decay: 0.01
gamma: 0.025
mars_type: adamw
embedding_mars_type: null # another mars_type for the embeddings and the head
optimize_1d: false
lr_1d_factor: 1.0
betas_1d: null
weight_decay_1d: 0.0
caution: false
clip_threshold: 1.0
correct_first_step: false
amsgrad: false
max_grad_norm: null
skip_nonfinite: true
foreach: null
fused: null
state_dtype: null
exact: false
