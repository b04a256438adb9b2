"""How much work to give an Intel GPU at once. Its driver resets it after some 15 s of queued work, and
Windows after 2 s in one kernel. The speeds here are an eighth of the peak or less, not measurements.
"""

from pagedcl.cl_kernels.device import Device

_LAUNCH_SECONDS = 0.5
_STEP_SECONDS = 5
_TOKEN_OPERATIONS = 16e9  # of a model with 8 billion weights
_KEYS_FOR_AS_MANY = 32_768  # at this length, such a model's attention takes as many operations again
_FEWEST, _UNLIMITED = 32, 1 << 30


def rows_per_launch(device: Device, operand: str, operations_per_row: float) -> int:
    return _fitting(device, operand, operations_per_row / _LAUNCH_SECONDS)


def tokens_per_step(device: Device, precision: str) -> int:
    """A step ends in a read-back, so this bounds the queue as well as each attention launch in it."""
    return _fitting(device, precision, _TOKEN_OPERATIONS / _STEP_SECONDS)


def token_cost(position: int) -> int:
    """How many of a step's tokens one at this position counts for."""
    return 1 + position // _KEYS_FOR_AS_MANY


def _fitting(device: Device, operand: str, speed_for_one: float) -> int:
    """A power of two."""
    if not device.caps.is_intel_gpu:
        return _UNLIMITED
    per_clock = 256 if device.backend.for_operand(operand).family == "xmx" else 32
    speed = per_clock * device.caps.cores * device.caps.likely_clock_mhz * 1e6
    return 1 << max(_FEWEST, int(speed / speed_for_one)).bit_length() - 1
