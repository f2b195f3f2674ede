"""How a bucket travels: its gradients to their owners, and its new weights to everyone."""
