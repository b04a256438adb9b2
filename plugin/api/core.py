"""ov.Core with the devices OCL, OCL.0, OCL.1, ... added. Every other name goes to OpenVINO untouched.

`patch_openvino` copies these methods into ov.Core itself. So they reach OpenVINO's own through `_stock`,
never through `super()`, and work on a core whose `__init__` was OpenVINO's.
"""

import os
import warnings
from collections.abc import Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import openvino as ov
from openvino import properties
from openvino._pyopenvino import Model as BareModel

import pagedcl
from pagedcl import transformations
from pagedcl.api.compiled_model import CompiledModel
from pagedcl.api.device_names import PRIORITIES, DeviceList, is_ours, settings_for, without_ours
from pagedcl.cl_kernels.device import list_devices
from pagedcl.config import KEYS, Config, by_name, look_up_property
from pagedcl.errors import CapacityError, DeviceError, InputError, ModelError
from pagedcl.lowering.graph import runs_on_device
from pagedcl.read_errors import explaining_read_errors
from pagedcl.transformations.adopt_paged import PAGED_TYPES
from pagedcl.transformations.lifetime import own_ops

_stock = SimpleNamespace(**{name: getattr(ov.Core, name) for name in dir(ov.Core) if name[0] != "_"})
_stock.init = ov.Core.__init__


class Core(ov.Core):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        _stock.init(self, *arguments, **options)
        transformations.register_ops(self)

    @property
    def available_devices(self) -> list[str]:
        return self.get_available_devices()

    def get_available_devices(self) -> list[str]:
        ours = list(list_devices())
        return [*_stock.get_available_devices(self), *(["OCL", *ours] if ours else [])]

    def read_model(self, model: Any, weights: Any = None, config: Any = None) -> ov.Model:
        """As ov.Core's, with errors that name the file at fault."""
        with explaining_read_errors(model, weights):
            return own_ops(_stock.read_model(self, model, weights, config))

    def compile_model(
        self, model: Any, device_name: Any = None, config: Any = None, *, weights: bytes | None = None
    ) -> Any:
        if listed := self._device_list(device_name, config):
            return self._compile_for_first(listed, model, config, weights)
        if not is_ours(device_name):
            return _stock.compile_model(self, model, device_name, config, weights=weights)
        settings = self._config(device_name, config)
        device = settings.open_device(device_name)
        return CompiledModel(self._as_model(model, weights), device, settings)

    def query_model(self, model: ov.Model, device_name: str, config: Any = None) -> dict[str, str]:
        """The nodes that run on the device, by name. Compiling leaves the others to the CPU plugin."""
        if listed := self._device_list(device_name, config):
            supported: dict[str, str] = {}
            for name in reversed(self._present(listed.devices)):
                supported |= self.query_model(model, name)
            return supported
        if not is_ours(device_name):
            return _stock.query_model(self, model, device_name, config)
        self._config(device_name, config).open_device(device_name)
        return {
            op.get_friendly_name(): device_name
            for op in self._as_model(model, None).get_ordered_ops()
            if op.get_type_name() in PAGED_TYPES or runs_on_device(op)
        }

    def import_model(self, model_stream: Any, device_name: str, config: Any = None) -> Any:
        if is_ours(device_name):
            raise ModelError("OCL has no format for compiled models; compile the model itself")
        return _stock.import_model(self, model_stream, device_name, config)

    def get_property(self, *arguments: Any, **options: Any) -> Any:
        named = dict(zip(("device_name", "property", "arguments"), arguments, strict=False)) | options
        if not is_ours(named.get("device_name")):
            return _stock.get_property(self, *arguments, **options)
        config = self._config(named["device_name"], None)
        device = config.open_device(named["device_name"])
        kinds = properties.device.Type
        values = config.properties(device) | {
            "AVAILABLE_DEVICES": [name.removeprefix("OCL.") for name in list_devices()],
            "FULL_DEVICE_NAME": device.caps.name,
            "DEVICE_ARCHITECTURE": f"OpenCL: {device.backend.name}",
            "DEVICE_TYPE": kinds.INTEGRATED if device.caps.shares_host_memory else kinds.DISCRETE,
            "OPTIMIZATION_CAPABILITIES": ["FP32", "FP16"],
            "OPTIMAL_BATCH_SIZE": 1,
            "RANGE_FOR_ASYNC_INFER_REQUESTS": (1, 1, 1),
            "RANGE_FOR_STREAMS": (1, 1),
            "GPU_DEVICE_TOTAL_MEM_SIZE": device.caps.global_memory,
            "GPU_DEVICE_MAX_ALLOC_MEM_SIZE": device.caps.max_buffer,
            "GPU_EXECUTION_UNITS_COUNT": device.queue.device.max_compute_units,
        }
        return look_up_property(values, named.get("property"), writable=KEYS)

    def set_property(self, *arguments: Any, **options: Any) -> None:
        """Of the settings that name no device, those that every device has apply to OCL too."""
        *device, settings = [*arguments, *(options[name] for name in sorted(options))]  # device_name first
        settings = dict([settings]) if isinstance(settings, tuple) else settings
        if device and is_ours(device[0]):
            self._config(device[0], settings).open_device(device[0])
            self._settings.setdefault(device[0], {}).update(by_name(settings))
            return
        _stock.set_property(self, *arguments, **options)
        if not device:
            shared = ("CACHE_DIR", "PERF_COUNT", "EXECUTION_MODE_HINT")
            ours = {key: value for key, value in by_name(settings).items() if key in shared}
            self._settings.setdefault("OCL", {}).update(ours)
        elif device == ["AUTO"]:
            self._settings.setdefault("AUTO", {}).update(by_name(settings))

    def get_versions(self, device_name: str) -> Mapping[str, Any]:
        if listed := self._device_list(device_name, None):
            names = self._present(listed.devices)
            return {name: version for each in names for name, version in self.get_versions(each).items()}
        if not is_ours(device_name):
            return _stock.get_versions(self, device_name)
        return {device_name: SimpleNamespace(description="pagedcl", build_number=pagedcl.__version__)}

    @cached_property
    def _settings(self) -> dict[str, dict[str, Any]]:
        """By device name. Those of "OCL" apply to all of ours."""
        return {}

    def _config(self, device_name: str, config: Any) -> Config:
        stored = Config.parse(self._settings.get("OCL")).updated(self._settings.get(device_name))
        return stored.updated(settings_for(device_name, config))

    def _device_list(self, device_name: Any, config: Any) -> DeviceList | None:
        """What a name such as "AUTO:OCL,CPU" lists, if any of that is ours."""
        if device_name in (None, "AUTO"):
            priorities = (self._settings.get("AUTO", {}) | by_name(config)).get(PRIORITIES, "")
            device_name = f"AUTO:{priorities}"
        return DeviceList.parse(device_name)

    def _present(self, names: list[str]) -> list[str]:
        available = self.get_available_devices()
        return [name for name in names if {name, f"{name}.0", name.removesuffix(".0")} & set(available)]

    def _compile_for_first(self, listed: DeviceList, model: Any, config: Any, weights: bytes | None) -> Any:
        """OpenVINO's AUTO cannot see our devices, so it gets the model only if one of its own is next."""
        config = self._settings.get(listed.kind, {}) | by_name(config)
        theirs = self._present([name for name in listed.devices if not is_ours(name)])
        their_keys = {
            key for name in ("AUTO", *theirs) for key in self.get_property(name, "SUPPORTED_PROPERTIES")
        }
        ours = {key: value for key, value in config.items() if key in KEYS or key not in their_keys}
        candidates = [name for name in listed.devices if is_ours(name) or name in theirs]
        while candidates and is_ours(candidates[0]):
            name = candidates.pop(0)
            try:
                return self.compile_model(model, name, ours, weights=weights)
            except (CapacityError, DeviceError, ModelError) as error:
                if not candidates:
                    raise
                warnings.warn(f"{listed.kind} passes over {name}: {error}", stacklevel=3)
        rest = f"AUTO:{','.join(theirs)}"
        return _stock.compile_model(self, model, rest, without_ours(config), weights=weights)

    def _as_model(self, model: Any, weights: bytes | None) -> ov.Model:
        if isinstance(model, ov.Model):
            return model
        if isinstance(model, BareModel):  # as `ov.compile_model` passes it
            return ov.Model(model)
        if not isinstance(model, str | bytes | os.PathLike):
            raise InputError(f"a model is an ov.Model or the path of one, not {type(model).__name__}")
        return self.read_model(
            model.encode() if weights is not None and isinstance(model, str) else model, weights
        )
