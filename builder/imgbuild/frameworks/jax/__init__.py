"""JAX."""

from imgbuild.frameworks import Framework

FRAMEWORK = Framework(
    "jax",
    r"jax|jax-cuda\d+-(plugin|pjrt)",
    gpu_package=r"jax-cuda.*",
    needs_ptxas=True,
    rank=5,
    compiles=True,
    trials=(("xla", "an XLA kernel"),),
)
