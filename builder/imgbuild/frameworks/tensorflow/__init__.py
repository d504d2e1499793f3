"""TensorFlow."""

from imgbuild.frameworks import Framework

FRAMEWORK = Framework(
    "tensorflow",
    "tensorflow(-cpu)?",
    gpu_package="tensorflow",
    needs_ptxas=True,
    rank=4,
    compiles=True,
    trials=(("xla", "an XLA kernel"),),
)
