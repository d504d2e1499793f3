"""CUDA's Python bindings."""
