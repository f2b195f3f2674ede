"""Tensors spread over a device mesh: FSDP2's and tensor parallelism's, and ShardedMars's own."""
