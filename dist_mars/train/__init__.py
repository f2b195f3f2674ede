"""The reference trainer. `launch` starts the ranks, and each of them runs `loop.train`."""
