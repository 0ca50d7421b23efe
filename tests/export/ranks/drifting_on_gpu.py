"""Both ranks know both sizes. Then one runs the kernel while the other falls back, and each waits for the other."""

import fused_linear
import torch
import torch.distributed as dist
from cases import rank
from fused_linear._runtime import agreement

agreement._GRACE_SECONDS = 1
torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group("gloo")
weight = torch.zeros(512, 256, dtype=torch.bfloat16, device="cuda")
for tokens in (8, 300, 300 if rank else 8):
    fused_linear.step(weight[:tokens], weight)
torch.cuda.synchronize()
