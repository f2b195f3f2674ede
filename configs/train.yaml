defaults:
  - _self_
  - model: tiny
  - data: stdlib
  - optimizer: mars
  - strategy: auto
  - recipe: null

nproc: null # every GPU, else 2 CPU ranks
device: auto
run_dir: null # a new folder under runs/
seed: 0
steps: 500
batch_size: 24 # sequences per step, over all ranks
micro_batch_size: null # most sequences in one forward pass of one rank
autocast: null # bf16 on GPUs that have it
max_skipped_in_a_row: 10
timeout_seconds: 600

schedule:
  warmup_steps: 30
  decay: cosine
  final_lr_factor: 0.1

eval:
  every: 100
  sequences: 128

checkpoint:
  every: 250
  keep: 2

log:
  every: 1
  progress: true
  tensorboard: false
