# @package _global_
# GPT-2 small with the MARS paper's optimizer settings and schedule. Needs data.path.
# docs/trainer.md lists how the authors' model differs.
defaults:
  - override /model: gpt2_small
  - override /data: files
  - override /optimizer: mars_paper

steps: 100000
batch_size: 480
micro_batch_size: 15
schedule:
  warmup_steps: 2000
  final_lr_factor: 0.005
eval:
  every: 1000
  sequences: 4800
checkpoint:
  every: 1000
log:
  every: 10
