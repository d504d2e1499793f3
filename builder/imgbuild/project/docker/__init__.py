"""Follows a Dockerfile without running it, to find the spec that gives the same image."""
