"""The cache: where it is, which folders it has, and how processes share it."""
