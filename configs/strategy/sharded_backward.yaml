# ShardedMars, reduced and stepped inside DDP's comm hook.
name: sharded_backward
reduce_dtype: null
