extends: cu128-cudnn9-runtime
description: JAX on CUDA 12.8 and cuDNN 9
python: 3.12  # The oldest that the newest JAX runs on.
packages: ["jax[cuda12]"]
