"""The server as a Ray Serve application, with a replica on each device. It needs the `ray` extra.

serve run pagedcl.server.ray_serve:build model=HuggingFaceTB/SmolLM2-135M-Instruct replicas=2
"""

import os
from typing import Any

import ray
from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field
from ray import serve

from pagedcl.cl_kernels.device import list_devices
from pagedcl.engine import LLM
from pagedcl.server.app import API_KEY_VARIABLE, create_app
from pagedcl.server.limits import Limits
from pagedcl.server.ray_gpus import require_counted, reserved_device


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str
    name: str | None = None  # that clients ask for; by default, `model`
    replicas: int = Field(1, ge=1)
    gpus: float = Field(1, ge=0)  # that Ray reserves for each replica; with 0, they share the fastest device
    cpus: float = Field(1, ge=0)
    max_queue: int = Limits.max_queue
    allowed_origins: list[str] = []
    allowed_hosts: list[str] | None = None
    llm: dict[str, Any] = {}  # further arguments of `pagedcl.LLM`


class _Replica:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        options = dict(settings.llm)
        is_named = "device" in options or os.environ.get("PAGEDCL_DEVICE")
        if not is_named and ray.is_initialized() and (reserved := ray.get_gpu_ids()):
            options["device"] = reserved_device(reserved, list_devices())
        self._llm = LLM(settings.model, **options)

    def __serve_build_asgi_app__(self) -> FastAPI:
        settings = self._settings
        return create_app(
            self._llm,
            settings.name or settings.model,
            os.environ.get(API_KEY_VARIABLE),
            Limits(settings.max_queue),
            allowed_origins=settings.allowed_origins,
            allowed_hosts=settings.allowed_hosts,
        )

    def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        if self._llm.failure:
            raise self._llm.failure


def build(settings: Settings) -> serve.Application:
    if settings.gpus and not ray.is_initialized() and not os.environ.get("RAY_ADDRESS"):
        require_counted(list_devices())
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="pagedcl",
        num_replicas=settings.replicas,
        max_ongoing_requests=settings.max_queue,  # Ray's default of 5 would starve the batch
        max_queued_requests=settings.max_queue,
        ray_actor_options={"num_gpus": settings.gpus, "num_cpus": settings.cpus},
    )
    return deployment.bind(settings)
