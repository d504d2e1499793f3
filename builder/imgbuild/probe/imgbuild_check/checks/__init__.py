"""The checks. Each takes the inventory and returns a verdict with its remedy."""
