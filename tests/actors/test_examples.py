"""The examples for clusters, as far as they can be checked without one. test_run.py submits a real job."""

import os
import shlex
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.util import validate_config
from ray.scripts.symmetric_run import CLUSTER_WAIT_TIMEOUT, curate_and_validate_ray_start_args

from cuco_ray import config
from cuco_ray.cli import parser
from tests.actors.standin import ROOT

EXAMPLES = ROOT / "examples/cluster"


def load(name):
    return yaml.safe_load((EXAMPLES / name).read_text())


def test_the_configs_load():
    assert config.load(EXAMPLES / "nvlink.yaml").cluster.groups == 2
    assert config.load(EXAMPLES / "roce.yaml").cluster.nodes_per_group == 2


def test_the_launchers_file_fits_rays_schema():
    validate_config(load("launcher.yaml") | {"cluster_synced_files": []})  # a default that `ray up` fills in


def test_the_ray_jobs_entrypoint_is_a_command():
    assert parser.parse(shlex.split(load("kuberay.yaml")["spec"]["entrypoint"])[1:]).command == "run"


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="set KUBERAY_CRD to KubeRay's ray.io_rayjobs.yaml")
def test_the_ray_job_fits_kuberays_schema():
    def strict(schema):
        """Kubernetes refuses or drops unknown fields, where JSON Schema allows them."""
        if not isinstance(schema, dict):
            return schema
        closed = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
        return closed | {key: strict(value) for key, value in schema.items()}

    versions = yaml.safe_load(Path(os.environ["KUBERAY_CRD"]).read_text())["spec"]["versions"]
    (schema,) = (version["schema"]["openAPIV3Schema"] for version in versions if version["name"] == "v1")
    jsonschema.validate(load("kuberay.yaml"), strict(schema))


@pytest.mark.parametrize(("status", "command"), [(2, "run"), (0, "resume")])
def test_the_slurm_script_starts_or_resumes(tmp_path, status, command):
    programs = {
        "scontrol": "echo node1",
        "srun": 'printf "%s\\n" "$RAY_AUTH_MODE" "$RAY_AUTH_TOKEN" "$RAY_SYMMETRIC_RUN_CLUSTER_WAIT_TIMEOUT" "$@"',
        "cuco-ray": f"exit {status}",
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {f"SLURM_{name}": "2" for name in ("JOB_NODELIST", "JOB_NUM_NODES", "CPUS_PER_TASK", "GPUS_ON_NODE")}
    environment = slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    mode, token, wait, *words = subprocess.check_output(
        ["bash", EXAMPLES / "slurm.sbatch", "a run"], env=environment, text=True
    ).splitlines()

    split = words.index("--")
    assert words[:2] == ["ray", "symmetric-run"]
    assert (mode, len(token)) == ("token", 64)
    assert int(wait) > CLUSTER_WAIT_TIMEOUT
    assert "--num-cpus" in curate_and_validate_ray_start_args(words[2:split])
    assert "--num-gpus" not in words  # the batch node's count may not be each node's
    parsed = parser.parse(words[split + 2 :])
    assert (parsed.command, parsed.address) == (command, "node1:6379")
    assert "a run" in vars(parsed).values()
