# Every rank holds all of the optimizer's state.
name: ddp
reduce_dtype: null
