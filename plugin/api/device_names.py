"""Which device names are ours, alone or in a list, and which settings are meant for them."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pagedcl.config import by_name
from pagedcl.errors import DeviceError

PRIORITIES = "MULTI_DEVICE_PRIORITIES"  # another way to give AUTO its list
_BY_DEVICE = "DEVICE_PROPERTIES"


def is_ours(device_name: object) -> bool:
    return isinstance(device_name, str) and device_name.partition(".")[0] == "OCL"


class DeviceList(NamedTuple):
    """A name such as "AUTO:OCL,CPU"."""

    kind: str
    devices: list[str]  # the preferred one first

    @classmethod
    def parse(cls, device_name: object) -> "DeviceList | None":
        """None unless the name lists a device of ours."""
        kind, _, listed = str(device_name).partition(":")
        names = [re.sub(r"\(\d+\)", "", name).strip() for name in listed.split(",")]  # "GPU(4)" has a count
        if not any(map(is_ours, names)):
            return None
        is_our_fallback = kind == "HETERO" and names[1:] in ([], ["CPU"])
        if kind != "AUTO" and not is_our_fallback:
            raise DeviceError(
                f"{device_name} cannot use OCL, since OpenVINO's {kind} plugin sees only native devices; "
                "use OCL, AUTO:OCL,CPU or HETERO:OCL,CPU"
            )
        return cls(kind, names)


def settings_for(device_name: str, config: Any) -> dict[str, Any]:
    """The settings for every device, and then those that are set apart for this one."""
    shared, by_device = _split(config)
    return shared | by_device.get("OCL", {}) | by_device.get(device_name, {})


def without_ours(config: Any) -> dict[str, Any]:
    """The settings that OpenVINO's AUTO can take."""
    shared, by_device = _split(config)
    theirs = {name: settings for name, settings in by_device.items() if not is_ours(name)}
    shared = {key: value for key, value in shared.items() if key != PRIORITIES and not key.startswith("OCL_")}
    return shared | ({_BY_DEVICE: theirs} if theirs else {})


def _split(config: Any) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """A device's own settings are a dict under its name, at the top or within DEVICE_PROPERTIES."""
    shared = by_name(config)
    by_device = by_name(shared.pop(_BY_DEVICE, None))
    for key, value in list(shared.items()):
        if isinstance(value, Mapping) and "_" not in key:
            by_device[key] = shared.pop(key)
    return shared, {name: by_name(settings) for name, settings in by_device.items()}
