"""Reads what wheels' binaries need, and checks that against the lock. This runs during a build."""
