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
init_from: null # a run whose weights this one starts from
branch_from: null # a run that this one goes on from, with its optimizer state and its step
seed: 0
steps: 500
batch_size: 24 # sequences per step, over all ranks
micro_batch_size: null # most sequences in one forward pass of one rank
autocast: null # bf16 on GPUs that have it
compile: false
max_skipped_in_a_row: 10
timeout_seconds: 600

schedule:
  warmup_steps: 30
  decay: cosine
  decay_fraction: 0.2 # of the steps, under wsd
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

# What every choice of these groups has, so that a file of the user's need not list it.
model:
  tokenizer: bytes
  activation_checkpointing: false
  find_unused_parameters: false # for a model that leaves some parameters out of a pass

data:
  bos: true # train on the token that the tokenizer puts before a prompt, if it has one

strategy:
  shard_grads: true # these four are for ShardedMars's hook
  overlap_gather: false
  compress: false # also for FSDP2 with replicas
  shard_size: null
  replicas: 1 # these three are FSDP2's
  cpu_offload: false
  param_dtype: null
