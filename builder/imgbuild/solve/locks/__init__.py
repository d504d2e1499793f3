"""Keeps the lock beside a spec current: whether it is stale, and which pins a new solve keeps."""
