"""What `.grad` is under the hook. Start with tensor.py."""
