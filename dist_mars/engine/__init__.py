"""A step and what it needs: shards, their cached tables, and a way to other ranks."""
