"""Asks the package indexes, directly and through uv."""
