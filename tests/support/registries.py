"""Real registries on loopback."""
