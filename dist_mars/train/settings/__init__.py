"""The config: its types, its checks, and the optimizers and schedules that it names."""
