"""Reads the files in which projects keep their requirements, where they are."""
