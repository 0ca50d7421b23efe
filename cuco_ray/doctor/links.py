"""What the measured links say of a machine."""

import statistics

from cuco_ray.doctor.check import Check
from cuco_ray.model.hardware import Hardware

_SLOW_SHARE = 0.5  # of the median among like pairs
_SLOWEST_RDMA_GB_PER_S = 3
_MOST_NAMED = 8


def check(hardware: Hardware) -> Check:
    lines, cures, slow = hardware.describe_pairs(), [], []
    for kind, links in hardware.pairs_by_kind().items():
        usual = statistics.median(link.gb_per_s for link in links)
        slow += [link for link in links if link.gb_per_s < _SLOW_SHARE * usual and not hardware.shared_gpu]
        if kind.startswith("between") and usual < _SLOWEST_RDMA_GB_PER_S:
            cures.append("That is the speed of sockets. If the nodes have RDMA NICs, name them with NCCL_IB_HCA.")
    if slow:
        named = (f"{link.source} to {link.target} ({link.gb_per_s:.1f} GB/s)" for link in slow[:_MOST_NAMED])
        more = f", and {len(slow) - _MOST_NAMED} more" * (len(slow) > _MOST_NAMED)
        lines.append(f"Slower than the others: rank {', '.join(named)}{more}.")
        cures.append("If `nvidia-smi topo -m` shows them alike, see `nvidia-smi nvlink -s` or `ibstat`.")
    # Behind one switch all pairs are alike. Over bridges, PCIe or a network they need not be.
    faulty = bool(slow) and hardware.multimem and hardware.lsa_team_size >= hardware.ranks
    return Check(name="links", status="failed" if faulty else "ok", detail="\n".join(lines), cure=" ".join(cures))
