import os
import subprocess
import sys
from pathlib import Path

import pytest
from ray._private import ray_constants

from cuco_ray.actors.connection import _janitor, loopback, return_home
from cuco_ray.backends import cache


def test_a_private_ray_gets_its_own_home_and_the_callers_settings_come_back(tmp_path, monkeypatch):
    """No Ray is started here. The fault test looks at the sockets of one that is."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)  # as after the caller's own `import ray`
    before = dict(os.environ)
    with loopback():
        assert not ray_constants.ENABLE_RAY_CLUSTER
        assert (Path.home() / "ray_bootstrap_config.yaml").read_text() == "{}"
        return_home()
        assert Path.home() == tmp_path
    assert ray_constants.ENABLE_RAY_CLUSTER
    assert dict(os.environ) == before
    assert not list(tmp_path.iterdir())


def test_a_private_rays_end_removes_dead_builds_and_spares_live_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("CUCO_RAY_CACHE", str(tmp_path / "my cache"))
    (dead := cache.root() / "sim" / f"{'0' * 32}.draft-x").mkdir(parents=True)

    def fill(live):
        with _janitor():
            assert dead.exists()
        assert live.exists() and not dead.exists()

    assert cache.entry("sim", "1" * 32, fill).exists()


OVERLAP = """
import os, psutil, signal, threading, time, ray
from cuco_ray.actors.connection import connect

started, joined = threading.Event(), threading.Event()

def first():
    with connect(cpus=1):
        started.set()
        joined.wait()

thread = threading.Thread(target=first)
thread.start()
started.wait()
with connect() as private:
    joined.set()
    thread.join()
    for child in psutil.Process().children():
        if child.name() in ("raylet", "gcs_server"):
            child.send_signal(signal.SIGHUP)  # as a terminal does to the whole group
    time.sleep(0.3)
    assert private.is_alive()
    print(ray.get(ray.remote(lambda: os.environ["RAY_AUTH_MODE"]).remote(), timeout=100), private.is_alive())
    (raylet,) = (child for child in psutil.Process().children() if child.name() == "raylet")
    raylet.kill()
    while private.is_alive():
        pass
    ray.remote(lambda build: None).remote(bytes(1 << 20))
print(ray.is_initialized(), os.environ["RAY_AUTH_MODE"])
"""


@pytest.mark.ray
def test_a_private_ray_wants_its_token_outlives_its_first_user_and_takes_no_driver_with_it(tmp_path):
    environment = os.environ | {"RAY_AUTH_MODE": "disabled", "TMPDIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", OVERLAP], env=environment, text=True)
    assert "token True\n" in output and "False disabled\n" in output  # Ray has its own say about the raylet
    assert not list(tmp_path.iterdir())
