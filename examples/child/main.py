"""Prints the version of the cuDNN that the loader finds."""

import ctypes

from packaging.version import Version

number = ctypes.CDLL("libcudnn.so.8").cudnnGetVersion()
print("cuDNN", Version(f"{number // 1000}.{number % 1000 // 100}.{number % 100}"))
