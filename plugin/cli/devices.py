"""List the OpenCL devices, fastest first. The one marked * is used unless another is asked for."""

import argparse

from pagedcl.cl_kernels.device import list_devices
from pagedcl.cl_kernels.device.backends import Backend, choose_backend
from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.cl_kernels.selection import get_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has none."""


def run(arguments: argparse.Namespace) -> None:
    default = get_device()  # with no device at all, this says what to install
    for id, caps in list_devices().items():
        print(f"{'*' if id == default.id else ' '} {id}  {caps.name}")
        kind = "GPU" if caps.is_gpu else "CPU"
        print(f"    {kind}, {caps.compute_units} compute units, {caps.global_memory / 2**30:.1f} GiB")
        print(f"    driver: {caps.driver}")
        if id == default.id:
            print(f"    back end: {default.backend.name}")
        if notice := portable_notice(caps, default.backend if id == default.id else choose_backend(caps)):
            print(f"    {notice}")


def portable_notice(caps: Capabilities, backend: Backend) -> str | None:
    if not caps.is_gpu or backend.name != "portable":
        return None
    return f"{caps.name} runs on the portable back end, without subgroups or matrix units, so it will be slow"
