import pytest

from cuco_ray.backends.cuda import devices, toolchain
from cuco_ray.errors import SetupError


def pytest_addoption(parser):
    parser.addoption("--sweeps", action="store_true", help="also run the tests marked `sweep`")


def takes_the_machine(item):
    return bool(item.get_closest_marker("ray") or item.get_closest_marker("gpu"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Ray and the GPU get one worker, and start first. Other files stay whole, for their modules' fixtures."""
    items.sort(key=takes_the_machine, reverse=True)
    for item in items:
        group = "machine" if takes_the_machine(item) else f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("sweep") and not item.config.getoption("sweeps"):
        pytest.skip("needs --sweeps")
    if item.get_closest_marker("gpu") and not devices.count_gpus():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("gpu") or item.get_closest_marker("nvcc"):
        try:
            toolchain.find().link_flags("cublas")
        except SetupError as error:
            pytest.skip(str(error))
