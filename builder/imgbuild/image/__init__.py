"""Turns a recipe into an image in the store, and has the engine run only what must run."""
