"""Turns what the search found into a lock."""
