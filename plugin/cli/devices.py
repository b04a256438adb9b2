"""List the OpenCL devices, fastest first. The one marked * is used unless another is asked for."""

import argparse

from pagedcl.cl_kernels.device import list_devices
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
