"""A runner's NCCL finds in the sandbox what the user's own finds outside."""

import pytest

from cuco_ray.backends import process
from cuco_ray.backends.cuda import devices, nccl_setup
from cuco_ray.backends.sandbox import Sandbox
from cuco_ray.model.settings.sandbox import SandboxSettings


@pytest.fixture
def root(monkeypatch, tmp_path):
    for folder in ("home", "etc/ld.so.conf.d", "opt/plugin", "scratch"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(nccl_setup, "ETC", tmp_path / "etc")
    return tmp_path


def test_the_users_settings_topology_and_plugins_can_be_read_and_nothing_else(root):
    if not process.means().protects_files:
        pytest.skip("needs a sandbox")
    texts = {
        "home/.nccl.conf": "NCCL_ALGO=Ring\n",
        "etc/nccl.conf": f"NCCL_TOPO_FILE={root}/opt/topo.xml\n",
        "etc/ld.so.conf.d/net.conf": f"# a plugin\n{root}/opt/plugin\n",
        "opt/topo.xml": "topology\n",
        "opt/plugin/libnccl-net.so": "plugin\n",
        "home/key": "private\n",
    }
    for name, text in texts.items():
        (root / name).write_text(text)
    variables = nccl_setup.environment({"NCCL_GRAPH_FILE": str(root / "home/key")})
    box = Sandbox(SandboxSettings(), tuple(nccl_setup.files(variables)))
    script = 'cat "$NCCL_CONF_FILE" ../opt/topo.xml ../opt/plugin/libnccl-net.so "$NCCL_GRAPH_FILE" 2>/dev/null'
    done = process.run(["sh", "-c", script], seconds=30, cwd=root / "scratch", env=variables, box=box)
    assert done.output.split() == ["NCCL_ALGO=Ring", "topology", "plugin"]


def test_on_efa_gin_goes_through_the_proxy_unless_the_user_has_chosen(root, monkeypatch):
    (root / "efa").mkdir()
    (root / "nic/device").mkdir(parents=True)
    monkeypatch.setattr(devices, "rdma_nics", lambda: [root / "nic"])
    assert "NCCL_GIN_TYPE" not in nccl_setup.environment({})
    (root / "nic/device/driver").symlink_to(root / "efa")
    assert nccl_setup.environment({})["NCCL_GIN_TYPE"] == "2"
    (root / "home/.nccl.conf").write_text("NCCL_GIN_TYPE=3\n")
    assert "NCCL_GIN_TYPE" not in nccl_setup.environment({})
