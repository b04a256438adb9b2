"""The settings that a model is compiled with: OpenVINO's keys where one exists, ours starting with `OCL_`."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import openvino as ov

from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.selection import get_device
from pagedcl.errors import InputError

# Programs written for OpenVINO's GPU plugin pass these. They are kept and read back, and change nothing.
HINTS = {
    "ACTIVATIONS_SCALE_FACTOR": -1.0,
    "ALLOW_AUTO_BATCHING": False,
    "AUTO_BATCH_TIMEOUT": 1000,
    "CACHE_ENCRYPTION_CALLBACKS": (),  # the cache holds kernels, and no weights
    "CACHE_MODE": "OPTIMIZE_SPEED",
    "COMPILATION_NUM_THREADS": 1,
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    "ENABLE_CPU_PINNING": False,
    "ENABLE_CPU_RESERVATION": False,
    "ENABLE_MMAP": True,
    "ENABLE_WEIGHTLESS": False,
    "GPU_DISABLE_WINOGRAD_CONVOLUTION": True,
    "GPU_ENABLE_LARGE_ALLOCATIONS": False,
    "GPU_ENABLE_LOOP_UNROLLING": False,
    "GPU_ENABLE_LORA_OPERATION": False,
    "GPU_ENABLE_SDPA_OPTIMIZATION": True,
    "GPU_HOST_TASK_PRIORITY": "MEDIUM",
    "GPU_QUEUE_PRIORITY": "MEDIUM",
    "GPU_QUEUE_THROTTLE": "MEDIUM",
    "LOG_LEVEL": "LOG_NONE",
    "MODEL_PRIORITY": "MEDIUM",
    "NUM_STREAMS": 1,
    "OFFLOAD_RATIO": 0,
    "PERFORMANCE_HINT": "LATENCY",
    "PERFORMANCE_HINT_NUM_REQUESTS": 0,
    "WEIGHTS_PATH": "",
}


@dataclass(frozen=True)
class Config:
    precision: str | None = None  # None: f16 on a GPU and f32 on a CPU
    kv_precision: str | None = None  # None: the same as `precision`
    cache_dir: Path | None = None
    device_number: str | None = None  # which device a plain "OCL" means
    profiling: bool = False
    cpu_fallback: bool = True
    paged_attention: bool = True
    accuracy_first: bool = False
    hints: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, settings: "Mapping[Any, Any] | Config | None") -> "Config":
        return settings if isinstance(settings, Config) else cls().updated(settings)

    def updated(self, settings: Mapping[Any, Any] | None) -> "Config":
        """These settings with some replaced. An unknown key or a bad value raises `InputError`."""
        config = self
        for name, value in by_name(settings).items():
            if name in _SETTINGS:
                attribute, parse = _SETTINGS[name]
                config = replace(config, **{attribute: parse(name, value)})
            elif name in HINTS:
                config = replace(config, hints={**config.hints, name: value})
            elif name == "CONFIG_FILE":
                if value:
                    raise InputError("CONFIG_FILE holds custom ops for OpenVINO's GPU plugin; OCL runs none")
            else:
                raise InputError(f"unknown config key {name!r}; the keys are: {', '.join(KEYS)}")
        return config

    def open_device(self, device: Device | str | None) -> Device:
        if self.device_number and device in (None, "OCL"):
            device = f"OCL.{self.device_number}"
        return get_device(device, cache_dir=self.cache_dir)

    def dtype(self, device: Device) -> str:
        """The precision that the model runs in on this device."""
        return self.precision or ("f16" if device.caps.is_gpu and not self.accuracy_first else "f32")

    def kv_dtype(self, device: Device) -> str:
        """The type of the paged cache. A model in f16 has nothing to gain from a wider one."""
        if self.kv_precision is None or (
            self.dtype(device) == "f16" and self.kv_precision in ("f32", "bf16")
        ):
            return self.dtype(device)
        return self.kv_precision

    def properties(self, device: Device) -> dict[str, Any]:
        """Every key with its value in effect, in the types that OpenVINO's devices answer with."""
        return {
            **HINTS,
            **self.hints,
            "INFERENCE_PRECISION_HINT": getattr(ov.Type, self.dtype(device)),
            "KV_CACHE_PRECISION": getattr(ov.Type, self.kv_dtype(device)),
            "CACHE_DIR": str(self.cache_dir or ""),
            "DEVICE_ID": device.id.removeprefix("OCL."),
            "PERF_COUNT": self.profiling,
            "EXECUTION_MODE_HINT": "ACCURACY" if self.accuracy_first else "PERFORMANCE",
            "OCL_CPU_FALLBACK": self.cpu_fallback,
            "OCL_PAGED_ATTENTION": self.paged_attention,
        }


def property_name(key: Any) -> str:
    """A key is a string, or an object of `openvino.properties`, which gives its name when called."""
    name = key() if callable(key) else key
    if not isinstance(name, str):
        raise InputError(f"a config key is a string, not {key!r}")
    return name


def by_name(settings: Mapping[Any, Any] | None) -> dict[str, Any]:
    """The settings with plain keys and values. `properties.cache_dir(folder)` and its like give an OVAny."""
    if settings is not None and not isinstance(settings, Mapping):
        raise InputError(f"config must be a dict, not {type(settings).__name__}")
    return {
        property_name(key): value.value if isinstance(value, ov.OVAny) else value
        for key, value in (settings or {}).items()
    }


def look_up_property(values: Mapping[str, Any], key: Any, writable: Collection[str]) -> Any:
    """What `get_property` answers, given the value of each property."""
    name = property_name(key)
    if name == "SUPPORTED_PROPERTIES":
        return {each: "RW" if each in writable else "RO" for each in [name, *values]}
    if name not in values:
        raise InputError(f"unknown property {name!r}; the properties are: {', '.join(sorted(values))}")
    return values[name]


def _word(value: Any) -> str:
    if isinstance(value, ov.Type):
        return value.get_type_name()
    return str(getattr(value, "name", value)).lower()  # OpenVINO's enums have a name


def _one_of(choices: Mapping[str, Any]) -> Callable[[str, Any], Any]:
    def parse(key: str, value: Any) -> Any:
        if _word(value) not in choices:
            raise InputError(f"{key} must be one of {', '.join(choices)}, not {value!r}")
        return choices[_word(value)]

    return parse


def _folder(key: str, value: Any) -> Path | None:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise InputError(f"{key} must be a path, not {value!r}")
    return Path(value) if value else None


def _device_number(key: str, value: Any) -> str | None:
    if value != "" and not str(value).isdecimal():
        raise InputError(f"{key} must be a device's number, not {value!r}")
    return str(value) or None


_flag = _one_of({"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False})
_FLOATS = {"f32": "f32", "f16": "f16", "dynamic": None}
_CACHE_FORMATS = _FLOATS | {name: name for name in ("bf16", "i8", "f8e4m3", "f8e5m2", "u4")}
_CACHE_FORMATS |= {"u8": "i8", "i4": "u4"}

_SETTINGS: dict[str, tuple[str, Callable[[str, Any], Any]]] = {
    "INFERENCE_PRECISION_HINT": ("precision", _one_of(_FLOATS)),
    "KV_CACHE_PRECISION": ("kv_precision", _one_of(_CACHE_FORMATS)),
    "CACHE_DIR": ("cache_dir", _folder),
    "DEVICE_ID": ("device_number", _device_number),
    "PERF_COUNT": ("profiling", _flag),
    "EXECUTION_MODE_HINT": ("accuracy_first", _one_of({"accuracy": True, "performance": False})),
    "OCL_CPU_FALLBACK": ("cpu_fallback", _flag),
    "OCL_PAGED_ATTENTION": ("paged_attention", _flag),
}
KEYS = sorted([*_SETTINGS, *HINTS])
