# ShardedMars. The hook sends each rank its rows; the step follows backward.
name: sharded_reduce
reduce_dtype: null
