"""Shards the state over DDP's ranks, and takes over its gradients. Start with sharding.py."""
