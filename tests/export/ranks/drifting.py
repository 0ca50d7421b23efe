"""Two ranks whose repeated calls come to differ, as on a GPU, where such calls do not wait for each other."""

import sys
import time

import linear
import torch.distributed as dist
from cases import rank
from linear._runtime import agreement

agreement._GRACE_SECONDS = 1
dist.init_process_group("gloo")
ranks_agreement = linear._package.team(None).agreement
for call in range(1000):
    ranks_agreement.note("the usual call" if call % 7 else "a rare call")
ranks_agreement.note("the usual call" if rank else "a call that falls back")
time.sleep(100)  # in place of a collective that never ends
sys.exit("nobody noticed")
