import pytest

from cuco_ray import config, jobs
from cuco_ray.errors import InputError, SetupError
from cuco_ray.run import pacing
from cuco_ray.run.layout import Layout
from tests.actors import standin


def layout(lone_gpus=None, *, backend="cuda", llm=None, **cluster):
    settings = config.load({"cluster": cluster}, {"llm": {"url": llm}})
    return Layout.of(jobs.make_job(standin.WORKLOAD, settings, backend=backend, ranks=4), settings, lone_gpus)


@pytest.mark.parametrize(
    ("arguments", "gpus"),
    [
        ({}, [4]),
        ({"lone_gpus": 8}, [4]),
        ({"lone_gpus": 3}, [1]),
        ({"lone_gpus": 4, "llm": "vllm:m"}, [1]),
        ({"gpus_per_node": 1}, [1]),
        ({"nodes_per_group": 2}, [2, 2]),
        ({"backend": "sim"}, [0]),
    ],
)
def test_ranks_share_a_gpu_only_on_a_lone_machine_or_when_told(arguments, gpus):
    assert [bundle.get("GPU", 0) for bundle in layout(**arguments).group] == gpus


@pytest.mark.parametrize("cluster", [{"nodes_per_group": 3}, {"gpus_per_node": 2}, {"nccl_env": {"PATH": "x"}}])
def test_a_topology_that_makes_no_sense_names_its_field(cluster):
    with pytest.raises(InputError, match=next(iter(cluster))):
        layout(**cluster)


def test_groups_fit_only_if_their_bundles_do():
    node = {"CPU": 8, "GPU": 4}
    layout(groups=3, nodes_per_group=2).check_fit([node] * 3)
    with pytest.raises(SetupError, match="each of 2 different nodes"):
        layout(nodes_per_group=2).check_fit([node | {"GPU": 8}])
    with pytest.raises(SetupError, match=r"group 2 of 2.*lower cluster\.groups"):
        layout(groups=2).check_fit([node, node | {"GPU": 3}])
    with pytest.raises(SetupError, match="0 accelerator_type:H100"):
        layout(resources={"accelerator_type:H100": 0.001}).check_fit([node])


def test_the_window_follows_the_slowest_stage():
    def window(**changes):
        return pacing.window(
            **{"propose": 2, "build": 0, "evaluate": 0.5, "builders": 2, "groups": 1, "limit": 16} | changes
        )

    assert 5 <= window() <= 8  # four replies must be under way for each one that is judged
    assert window(groups=16) >= 80
    assert window(propose=0) == 2
    assert window(build=20) <= 6  # more would only wait for a builder
    assert window(propose=600) == 16
