"""One GPU, through the driver. The process ends after one trial, and that frees everything."""

from __future__ import annotations

import ctypes
import struct
from ctypes import byref, c_float, c_ulonglong
from typing import Sequence

from imgbuild.check.workers import api
from imgbuild.check.workers.api import Api
from imgbuild.check.workers.numbers import Trial


class Device:
    def __init__(self, driver: Api, ordinal: int) -> None:
        self.driver = driver
        self.ordinal = ordinal
        self._handle = driver.integer("cuDeviceGet", ordinal)

    @classmethod
    def open(cls, ordinal: int) -> Device:
        driver = Api(ctypes.CDLL("libcuda.so.1"))
        driver("cuInit", 0)
        device = cls(driver, ordinal)
        device.select()
        return device

    def select(self) -> None:
        """Make its primary context current, which is the one that NVIDIA's libraries then use."""
        self.driver("cuCtxSetCurrent", self.driver.create("cuDevicePrimaryCtxRetain", self._handle))

    def name(self) -> str:
        buffer = ctypes.create_string_buffer(256)
        self.driver("cuDeviceGetName", buffer, len(buffer), self._handle)
        return buffer.value.decode(errors="replace")

    def sm(self) -> int:
        major, minor = (
            self.driver.integer("cuDeviceGetAttribute", attribute, self._handle)
            for attribute in (
                api.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                api.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        return major * 10 + minor

    def allocate(self, size: int) -> int:
        address = c_ulonglong()
        self.driver("cuMemAlloc_v2", byref(address), max(size, 1))
        return address.value

    def upload(self, values: Sequence[float], kind: str = "f") -> int:
        """`kind` is a format character of `struct`."""
        data = struct.pack(f"{len(values)}{kind}", *values)
        address = self.allocate(len(data))
        self.driver("cuMemcpyHtoD_v2", address, data, len(data))
        return address

    def result(self, address: int, expected: Sequence[float]) -> Trial:
        data = (c_float * len(expected))()
        self.driver("cuCtxSynchronize")
        self.driver("cuMemcpyDtoH_v2", data, address, ctypes.sizeof(data))
        return Trial(list(data), expected, self.ordinal)
