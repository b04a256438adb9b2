"""The errors of every layer. This module imports nothing, so all of them can share it."""


class Error(RuntimeError):
    """Base of everything that pagedcl raises on purpose. Programs written for OpenVINO catch RuntimeError."""


class InputError(Error, ValueError):
    """An argument, tensor or setting is wrong. Nothing has changed."""


class ModelError(Error):
    """A model cannot be read, or uses something that pagedcl does not implement."""


class DeviceError(Error):
    """There is no such OpenCL device, or its driver refused."""


class CapacityError(Error):
    """The request is valid, but more than the device or the cache can hold."""
