"""ShardedMars: optimizer state split evenly over the ranks of a DDP job."""
