kind: mars
lr: 3e-3
betas: [0.9, 0.99]
eps: 1e-8
weight_decay: 0.01
decay_embeddings: true
gamma: 0.025
mars_type: adamw
embedding_mars_type: null # another mars_type for the embeddings and the head
embedding_gamma: null # another gamma for them
auto_groups: false # take the groups from dist_mars.param_groups
for_model: false # with auto_groups: from Mars.for_model instead, and keep no last_grad if it can
split_fused: true # with auto_groups: q, k and v of one weight count as three matrices
ns_steps: 5
ns_coefficients: [3.4445, -4.775, 2.0315]
cautious_decay: false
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
