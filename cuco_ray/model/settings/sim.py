"""The `sim` section: the machine that the simulator models, and how long it may take."""

from pydantic import Field

from cuco_ray.model.base import Record


class SimSettings(Record):
    nodes: int = Field(1, ge=1, le=8, description="ranks are split evenly over this many LSA teams")
    seed: int = Field(0, ge=0, description="chooses inputs and schedules")
    sms: int = Field(4, ge=1, le=132, description="SMs of each simulated rank, unless --sms says otherwise")
    seconds: float = Field(60, gt=0, description="most work for one simulated run, in nominal CPU seconds")
    long_run_seconds: float = Field(0.75, ge=0, description="the full check's long run stops after this much work")
    probe_seconds: float = Field(0.5, ge=0, description="work for the optional part of each of the deeper checks")
    lifetime_steps: int = Field(10**8, ge=0, le=2**53, description="a kernel's counters must last for this many steps")
    screen_seconds: float = Field(5, gt=0, description="on a GPU run, most work for the quick check before the GPU")
    # NVLink and RoCE. docs/simulator.md gives the sources.
    lsa_latency_us: float = Field(0.6, gt=0, description="of a store to a peer in the LSA team")
    lsa_gb_per_s: float = Field(370.8, gt=0, description="out of a whole GPU, to its LSA team")
    gin_latency_us: float = Field(5.0, gt=0, description="of a GIN put")
    gin_gb_per_s: float = Field(50.0, gt=0, description="out of a whole GPU's NIC")
