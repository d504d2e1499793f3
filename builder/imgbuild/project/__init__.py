"""Writes a project's files: its first spec, the bake file, the CI matrix and the catalog."""
