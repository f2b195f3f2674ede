# torch's ZeroRedundancyOptimizer: whole tensors are dealt out to the ranks.
name: zero
reduce_dtype: null
