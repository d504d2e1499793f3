"""CuPy."""

from imgbuild.frameworks import Framework

FRAMEWORK = Framework(
    "cupy",
    r"cupy(-cuda\d+x?)?",
    optional_files=r"/cupy(_backends|x)?/.*(cudnn|nccl|cusparselt|cutensor)",
    rank=6,
    compiles=True,
)
