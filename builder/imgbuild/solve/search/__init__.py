"""Finds the CUDA and cuDNN that a spec's packages can share, and versions that meet every rule."""
