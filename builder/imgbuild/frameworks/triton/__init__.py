"""triton."""

PACKAGES = frozenset({"triton", "pytorch-triton"})
"""Either compiles a C extension when it first runs a kernel."""
