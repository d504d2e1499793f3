"""Solve, build, probe and publish GPU base images."""

__version__ = "0.1.0"
