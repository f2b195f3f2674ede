"""The trainer's Hydra configs. docs/trainer.md describes every key."""
