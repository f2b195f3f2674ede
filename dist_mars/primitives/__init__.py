"""Building blocks for kernels and collectives. Nothing here knows of an optimizer."""
