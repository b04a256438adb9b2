"""Two replicas on a Ray cluster that stays on loopback."""

import os
import socket
import subprocess
import sys
import time
from unittest import mock

import pytest

import pagedcl
from tests.models.folders import write_chat_model

pytestmark = pytest.mark.ray

SETTINGS = {"config": {"INFERENCE_PRECISION_HINT": "f32"}, "max_batched_tokens": 16}
LOCAL_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def test_requests_are_answered_after_a_replica_dies(tmp_path):
    """Ray runs in a process of its own, since it reads its environment on import and takes over signals."""
    folder = write_chat_model(tmp_path / "model")
    [expected] = pagedcl.LLM(folder, **SETTINGS).generate("hello", 6)
    command = [sys.executable, "-m", __name__, str(folder), expected.text]
    process = subprocess.run(
        command, env=os.environ | LOCAL_ONLY, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stderr


def keep_replicas_on_loopback():
    """Each replica opens a gRPC port on every interface, and Ray has no setting for it."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, "127.0.0.1:0")


def lose_a_replica(folder, expected):
    import openai
    import ray
    from ray import serve

    from pagedcl.server.ray_serve import Settings, build

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", timeout=120)

    def replicas():
        actors = ray.util.list_named_actors(all_namespaces=True)
        return {actor["name"] for actor in actors if actor["name"].startswith("SERVE_REPLICA")}

    def check_answers():
        request = {"model": "tiny", "prompt": "hello", "max_tokens": 6}
        for _ in range(4):
            assert client.completions.create(**request).choices[0].text == expected
            chunks = client.completions.create(**request, stream=True)
            assert "".join(chunk.choices[0].text for chunk in chunks) == expected

    # Even with usage statistics off, the dashboard's process asks cloud metadata addresses where it is.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=100 * 2**20,
            runtime_env={"worker_process_setup_hook": keep_replicas_on_loopback},
        )
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(build(Settings(model=folder, name="tiny", replicas=2, gpus=0, llm=SETTINGS)))
        check_answers()
        victim, survivor = replicas()
        ray.kill(ray.get_actor(victim, namespace="serve"))
        while victim in replicas():
            time.sleep(0.1)
        check_answers()
        assert survivor in replicas()
    finally:
        ray.shutdown()


if __name__ == "__main__":
    lose_a_replica(*sys.argv[1:])
