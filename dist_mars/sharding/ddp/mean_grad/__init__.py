"""The tensor subclass that `.grad` is under the hook. Start with tensor.py."""
