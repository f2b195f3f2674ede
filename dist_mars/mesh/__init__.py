"""Tensors that are sharded over a DeviceMesh: by FSDP2, tensor parallelism or ShardedMars."""
