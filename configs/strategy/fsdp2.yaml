# FSDP2 shards weights, gradients and state.
name: fsdp2
reduce_dtype: null
