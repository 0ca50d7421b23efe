"""What to do about a failure, by the words of CUDA, NCCL and Ray."""

import re

NETWORK = (
    "The nodes must reach each other on TCP's ephemeral ports. Name the interface with NCCL_SOCKET_IFNAME in "
    "cluster.nccl_env, and check the firewall."
)
BUSY = "Another job may hold these GPUs, or their nodes are still starting: see `ray status` and `nvidia-smi`."

_BY_SYMPTOM = {
    r"/dev/shm": "Give /dev/shm at least 1 GiB: `docker run --shm-size=16g`, or a memory volume on Kubernetes.",
    r"ibv_(reg_mr|create_\w+).*allocate memory": "RDMA must pin memory: start Ray after `ulimit -l unlimited`.",
    r"out of memory|did not provide": BUSY,
    r"busy or unavailable": "Set the GPUs' compute mode to default: `nvidia-smi -c 0`.",
    r"driver version is insufficient|driver lacks|unsupported display driver": "Install NVIDIA's driver 580 or later.",
    r"not yet initialized|NVLS|cuMulticast": (
        "Restart nvidia-fabricmanager, or go without the switch's sums: NCCL_NVLS_ENABLE: 0 in cluster.nccl_env."
    ),
    r"uncorrectable": "A GPU or an NVLink is faulty: see `nvidia-smi -q`, and Xid errors in `dmesg`.",
    r"ibv_\w+|NET/IB|IBV_WC": (
        "Compare `ibv_devinfo` on the nodes. In cluster.nccl_env, name the NICs with NCCL_IB_HCA and, on RoCE, the "
        "address with NCCL_IB_GID_INDEX."
    ),
    r"Permission denied|Operation not permitted": (
        "The sandbox may hide a file that NCCL needs: list its folder in sandbox.readable. To tell, try once with "
        "`sandbox: {enabled: false}`."
    ),
    r"no socket interface|Connection (refused|reset|timed out)|No route to host|Network is unreachable": NETWORK,
    r"No module named|CuPy does not load": "Install the same cuco-ray[cuda] on every node, in Ray's Python.",
}


def for_message(message: str, otherwise: str) -> str:
    return next((cure for words, cure in _BY_SYMPTOM.items() if re.search(words, message, re.IGNORECASE)), otherwise)
