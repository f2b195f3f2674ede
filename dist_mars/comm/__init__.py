"""Collectives on sharded tensors, exact or in 8 bits. They know no optimizer, and no DDP."""
