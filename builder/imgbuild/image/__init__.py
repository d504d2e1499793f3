"""Turns a lock into a Dockerfile, or into an image in the store, with an engine only for what must run."""
