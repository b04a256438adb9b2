"""The check of a back end against the portable one, made once for each device, driver and release."""

import contextlib
import warnings

import pyopencl as cl

from pagedcl.cl_kernels.checks.cases import FIRST_USE, Case
from pagedcl.cl_kernels.checks.reference import row_error
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.device.records import UnusableRecord
from pagedcl.errors import DeviceError

_LONGEST_FAULT = 600  # characters; a build log can fill screens


def is_trusted(device: Device, portable: Device) -> bool:
    """Warns if it is not, at every start: the user is paying for it in speed."""
    record, verdict = device.record("checks"), {}
    with contextlib.suppress(UnusableRecord):
        verdict = record.read()
    fault = verdict["fault"] if verdict.get("stamp") == record.stamp else check_backend(device, portable)
    if fault:
        warnings.warn(
            f"the back end {device.backend.name} does not work on {device.caps.name}, so a slower one "
            f"is used: {fault}. `pagedcl selftest` checks again, and prints a report to attach to a bug.",
            stacklevel=2,
        )
    return not fault


def check_backend(device: Device, portable: Device) -> str | None:
    """What is wrong with the back end, if anything. The answer is remembered, where the disk allows."""
    faults = (
        f"{name}: {fault}" for name, case in FIRST_USE.items() if (fault := _fault(case, device, portable))
    )
    first = next(faults, None)
    with contextlib.suppress(OSError):
        record = device.record("checks")
        record.write({"fault": first, "stamp": record.stamp})
    return first


def _fault(case: Case, device: Device, portable: Device) -> str | None:
    try:
        if device.backend.warpgroups:  # fails at once where a kernel would take seconds to
            device.build("tile/hopper_probe.cl")
        outcome = case(device)
    except (DeviceError, cl.Error) as error:
        return str(error)[:_LONGEST_FAULT]
    with contextlib.suppress(DeviceError, cl.Error):
        if row_error(outcome.result, case(portable).result) <= outcome.tolerance:
            return None
    # One of the two is wrong. Stepping down to a portable back end that a driver miscompiles helps nobody.
    return None if outcome.passed else f"a row is off by {outcome.error:.1e}"
