# sharded_backward where the optimizer allows it, else sharded_reduce; ddp for the baselines.
name: auto
reduce_dtype: null
