"""ov.Core with the devices OCL, OCL.0, OCL.1, ... added. Every other name goes to OpenVINO untouched."""

import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import openvino as ov
from openvino import properties

import pagedcl
from pagedcl import transformations
from pagedcl.api.compiled_model import CompiledModel
from pagedcl.cl_kernels.device import list_devices
from pagedcl.config import KEYS, Config, look_up_property, property_name
from pagedcl.errors import InputError, ModelError
from pagedcl.lowering.graph import runs_on_device
from pagedcl.read_errors import explaining_read_errors
from pagedcl.transformations.adopt_paged import PAGED_TYPES
from pagedcl.transformations.lifetime import own_ops


class Core(ov.Core):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        transformations.register_ops(self)
        self._settings: dict[str, dict[Any, Any]] = {}  # by device name; those of "OCL" apply to them all

    @property
    def available_devices(self) -> list[str]:
        return self.get_available_devices()

    def get_available_devices(self) -> list[str]:
        ours = list(list_devices())
        return [*super().get_available_devices(), *(["OCL", *ours] if ours else [])]

    def read_model(self, model: Any, weights: Any = None, config: Any = None) -> ov.Model:
        """As ov.Core's, with errors that name the file at fault."""
        with explaining_read_errors(model, weights):
            return own_ops(super().read_model(model, weights, config))

    def compile_model(
        self, model: Any, device_name: Any = None, config: Any = None, *, weights: bytes | None = None
    ) -> Any:
        if not _is_ours(device_name):
            return super().compile_model(model, device_name, config, weights=weights)
        settings = self._config(device_name, config)
        device = settings.open_device(device_name)
        return CompiledModel(self._as_model(model, weights), device, settings)

    def query_model(self, model: ov.Model, device_name: str, config: Any = None) -> dict[str, str]:
        """The nodes that run on the device, by name. Compiling leaves the others to the CPU plugin."""
        if not _is_ours(device_name):
            return super().query_model(model, device_name, config)
        self._config(device_name, config).open_device(device_name)
        return {
            op.get_friendly_name(): device_name
            for op in self._as_model(model, None).get_ordered_ops()
            if op.get_type_name() in PAGED_TYPES or runs_on_device(op)
        }

    def import_model(self, model_stream: Any, device_name: str, config: Any = None) -> Any:
        if _is_ours(device_name):
            raise ModelError("OCL has no format for compiled models; compile the model itself")
        return super().import_model(model_stream, device_name, config)

    def get_property(self, *arguments: Any, **options: Any) -> Any:
        named = dict(zip(("device_name", "property", "arguments"), arguments, strict=False)) | options
        if not _is_ours(named.get("device_name")):
            return super().get_property(*arguments, **options)
        config = self._config(named["device_name"], None)
        device = config.open_device(named["device_name"])
        kinds = properties.device.Type
        values = config.properties(device) | {
            "AVAILABLE_DEVICES": [name.removeprefix("OCL.") for name in list_devices()],
            "DEVICE_ID": device.id.removeprefix("OCL."),
            "FULL_DEVICE_NAME": device.caps.name,
            "DEVICE_ARCHITECTURE": f"OpenCL: {device.backend.name}",
            "DEVICE_TYPE": kinds.INTEGRATED if device.caps.shares_host_memory else kinds.DISCRETE,
            "OPTIMIZATION_CAPABILITIES": ["FP32", "FP16"],
            "RANGE_FOR_ASYNC_INFER_REQUESTS": (1, 1, 1),
            "RANGE_FOR_STREAMS": (1, 1),
            "GPU_DEVICE_TOTAL_MEM_SIZE": device.caps.global_memory,
        }
        return look_up_property(values, named.get("property"), writable=KEYS)

    def set_property(self, *arguments: Any, **options: Any) -> None:
        """Of the settings that name no device, those that every device has apply to OCL too."""
        *device, settings = [*arguments, *(options[name] for name in sorted(options))]  # device_name first
        settings = dict([settings]) if isinstance(settings, tuple) else settings
        if device and _is_ours(device[0]):
            self._config(device[0], settings).open_device(device[0])
            self._settings.setdefault(device[0], {}).update(settings or {})
            return
        super().set_property(*arguments, **options)
        if not device:
            shared = ("CACHE_DIR", "PERF_COUNT", "EXECUTION_MODE_HINT")
            ours = {key: value for key, value in settings.items() if property_name(key) in shared}
            self._settings.setdefault("OCL", {}).update(ours)

    def get_versions(self, device_name: str) -> Mapping[str, Any]:
        if not _is_ours(device_name):
            return super().get_versions(device_name)
        return {device_name: SimpleNamespace(description="pagedcl", build_number=pagedcl.__version__)}

    def _config(self, device_name: str, config: Any) -> Config:
        return (
            Config.parse(self._settings.get("OCL")).updated(self._settings.get(device_name)).updated(config)
        )

    def _as_model(self, model: Any, weights: bytes | None) -> ov.Model:
        if isinstance(model, ov.Model):
            return model
        if not isinstance(model, str | bytes | os.PathLike):
            raise InputError(f"a model is an ov.Model or the path of one, not {type(model).__name__}")
        return self.read_model(
            model.encode() if weights is not None and isinstance(model, str) else model, weights
        )


def _is_ours(device_name: object) -> bool:
    return isinstance(device_name, str) and device_name.partition(".")[0] == "OCL"
