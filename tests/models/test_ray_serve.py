"""The docs' `serve run` command, on a Ray cluster that has no network but loopback."""

import subprocess
import sys
import time
from dataclasses import replace
from unittest import mock

import openai
import pytest
from fastapi.testclient import TestClient

import pagedcl
from pagedcl.cl_kernels.targets import TARGETS
from tests.models.examples import BASH, ROOT, activated, example, has_run
from tests.models.folders import SMOLLM2, write_chat_model

pytestmark = [pytest.mark.ray, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]

# Ray listens on every interface, and has no setting that stops it.
ON_LOOPBACK = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
LOCAL_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_chat_model(tmp_path_factory.mktemp("model")))


def test_a_replica_follows_its_settings(folder, monkeypatch):
    from pagedcl.server.ray_serve import Settings, _Replica

    monkeypatch.setenv("PAGEDCL_API_KEY", "key")
    browsers = {"allowed_origins": ["http://page.example"], "allowed_hosts": ["testserver"]}
    replica = _Replica(Settings(model=folder, name="tiny", max_queue=2, llm={"context_limit": 8}, **browsers))
    with TestClient(replica.__serve_build_asgi_app__(), headers={"Authorization": "Bearer key"}) as client:
        assert client.get("/v1/models/tiny").status_code == 200
        assert client.get("/v1/models", headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert client.get("/health", headers={"Origin": "http://page.example"}).status_code == 200
        assert client.get("/health", headers={"Host": "page.example"}).status_code == 403
        assert "at most 2" in client.post("/v1/completions", json={"prompt": [5], "n": 3}).text
        assert "context is 8" in client.post("/v1/completions", json={"prompt": [5] * 9}).text


def test_a_replica_opens_the_gpu_that_ray_reserved(folder, monkeypatch):
    from pagedcl.server import ray_serve

    amd = replace(TARGETS["xe2"], extensions=frozenset({"cl_amd_device_attribute_query"}))
    monkeypatch.delenv("PAGEDCL_DEVICE", raising=False)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    monkeypatch.setattr(ray_serve, "ray", mock.Mock(get_gpu_ids=lambda: [1]))
    monkeypatch.setattr(ray_serve, "list_devices", lambda: {"OCL.0": amd, "OCL.1": amd})
    monkeypatch.setattr(ray_serve, "LLM", opening := mock.Mock())
    ray_serve._Replica(ray_serve.Settings(model=folder))
    ray_serve._Replica(ray_serve.Settings(model=folder, llm={"device": "OCL.0"}))
    assert [call.kwargs["device"] for call in opening.call_args_list] == ["OCL.1", "OCL.0"]


def test_replicas_do_not_wait_for_an_intel_gpu_that_ray_cannot_count(folder, monkeypatch):
    from pagedcl.server import ray_serve

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(ray_serve, "list_devices", lambda: {"OCL.0": TARGETS["xe2"]})
    with pytest.raises(pagedcl.DeviceError, match="dpctl"):
        ray_serve.build(ray_serve.Settings(model=folder))
    assert ray_serve.build(ray_serve.Settings(model=folder, gpus=0))


def test_requests_are_answered_after_a_replica_dies(folder):
    [expected] = pagedcl.LLM(folder).generate("hello", 6)
    script = example("serving.md", "serve run", {SMOLLM2: folder})
    command = [*ON_LOOPBACK, sys.executable, "-m", __name__, script, folder, expected.text]
    process = subprocess.run(
        command,
        cwd=ROOT,
        env=activated(**LOCAL_ONLY, PAGEDCL_DEVICE="OCL.0"),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    has_run(script)


def serve_and_lose_a_replica(script, folder, expected):
    import ray.serve

    # Even with usage statistics off, the dashboard's process asks cloud metadata addresses where it is.
    # `serve run` would start one with a cluster of its own, so it joins this one. The GPUs are only counted.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init("local", num_cpus=2, num_gpus=2, include_dashboard=False, object_store_memory=100 * 2**20)
    server = subprocess.Popen(
        [*BASH, f"exec {script}"], env=activated(RAY_ADDRESS=ray.get_runtime_context().gcs_address)
    )
    client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none", timeout=120)

    def wait_until(condition):
        end = time.monotonic() + 240
        while not condition():
            assert server.poll() is None and time.monotonic() < end
            time.sleep(0.2)

    def is_serving():
        try:
            return bool(client.with_options(max_retries=0).models.list().data)
        except (openai.APIConnectionError, openai.NotFoundError):
            return False

    def replicas():
        actors = ray.util.list_named_actors(all_namespaces=True)
        return {actor["name"] for actor in actors if actor["name"].startswith("SERVE_REPLICA")}

    def both_run():
        states = ray.serve.status().applications["default"].deployments["pagedcl"].replica_states
        return states == {"RUNNING": 2}

    def check_answers():
        request = {"model": folder, "prompt": "hello", "max_tokens": 6}
        for _ in range(4):
            assert client.completions.create(**request).choices[0].text == expected
            chunks = client.completions.create(**request, stream=True)
            assert "".join(chunk.choices[0].text for chunk in chunks) == expected

    try:
        wait_until(lambda: is_serving() and both_run())
        check_answers()
        victim, survivor = replicas()
        ray.kill(ray.get_actor(victim, namespace="serve"))
        wait_until(lambda: victim not in replicas())
        check_answers()
        assert survivor in replicas()
    finally:
        server.kill()
        ray.shutdown()


if __name__ == "__main__":
    serve_and_lose_a_replica(*sys.argv[1:])
