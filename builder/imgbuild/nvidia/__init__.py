"""Facts about NVIDIA's libraries, GPUs and drivers, for the solver, the probe and `verify` alike.

This package is packed into the probe, so it uses only the standard library of Python 3.8, and `errors`.
"""
