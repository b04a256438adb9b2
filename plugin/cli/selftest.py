"""Run single layers on a device, compare them with float64, and print a report to attach to a bug."""

import argparse
import platform
import time
from dataclasses import asdict

import pyopencl as cl

from pagedcl import __version__
from pagedcl.cl_kernels import Device
from pagedcl.cl_kernels.checks.cases import FIRST_USE, SELFTEST, Case
from pagedcl.cl_kernels.checks.first_use import check_backend
from pagedcl.cl_kernels.selection import get_device, open_backends
from pagedcl.cli import flags
from pagedcl.errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_device(parser)
    parser.add_argument("--backend", metavar="NAME", help="test this back end, not the one that is chosen")
    parser.add_argument("--quick", action="store_true", help="only the cases of the check at first use")


def run(arguments: argparse.Namespace) -> int:
    *tuned, portable = open_backends(arguments.device)
    named = get_device(portable.id, arguments.backend) if arguments.backend else None
    _describe(portable)
    failures = 0
    for device in [] if named else tuned:
        fault = check_backend(device, portable)
        print(f"first use of {device.backend.name}: {f'FAILED: {fault}' if fault else 'ok'}", flush=True)
        if not fault:
            break
        failures += 1

    device = named or get_device(portable.id)
    print(f"back end: {device.backend.name}, with {len(device.tuning.winners)} tuned tilings\n")
    for name, case in (FIRST_USE if arguments.quick else SELFTEST).items():
        print(f"{name:48}", end="", flush=True)  # if the driver crashes, this line names the case
        failures += not _run_case(case, device)
    print(f"\n{failures} FAILED" if failures else "\nall passed")
    return 1 if failures else 0


def _describe(device: Device) -> None:
    print(f"pagedcl {__version__}, pyopencl {cl.VERSION_TEXT}, Python {platform.python_version()}")
    print(platform.platform())
    for name, value in asdict(device.caps).items():
        print(f"{name}: {' '.join(sorted(value)) if name == 'extensions' else value}", flush=True)


def _run_case(case: Case, device: Device) -> bool:
    start = time.perf_counter()
    try:
        outcome = case(device)
    except (Error, cl.Error) as error:
        print(f"FAILED  {error}")
        return False
    verdict, seconds = "ok" if outcome.passed else "FAILED", time.perf_counter() - start
    print(f"{verdict:8}error {outcome.error:.1e} of {outcome.tolerance:.0e} allowed, {seconds:.1f} s")
    return outcome.passed
