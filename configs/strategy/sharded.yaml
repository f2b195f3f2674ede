# ShardedMars with no hook: DDP averages the gradients.
name: sharded
reduce_dtype: null
