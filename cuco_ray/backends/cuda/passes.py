"""nvcc's steps, with its host and device passes side by side. That takes a third less time, and two cores."""

import functools
import re
import shlex
import tempfile
from pathlib import Path

from cuco_ray.backends import process

_NEEDED = ("PATH", "CICC_PATH", "LD_LIBRARY_PATH")
_ORDER = ("-E", "cudafe++", "-E", "cicc", "ptxas", "fatbinary")  # a word of each step, the first two being the host's


@functools.cache
def side_by_side(*command: str | Path) -> process.Command:
    """For an nvcc command that compiles kernel.cu. If its steps are not the known ones, that command itself."""
    with tempfile.TemporaryDirectory(prefix="cuco-ray-") as folder:
        listed = process.run([*command, "--keep", "--dryrun"], seconds=60, cwd=Path(folder)).output
    lines = re.findall(r"^#\$ (.*)", listed.replace(f"{Path(folder).resolve()}/", ""), re.MULTILINE)
    variables = dict(line.split("=", 1) for line in lines if re.match(r"\w+=", line))
    # All that the device's pass takes from the host's is a name for the module, so both are given one.
    steps = [line.replace(" --gen_module_id_file", "") for line in lines if not re.match(r"\w+=", line)]
    if len(steps) <= len(_ORDER) or not all(word in step for word, step in zip(_ORDER, steps, strict=False)):
        return command
    script = [
        "set -e",
        *(f"export {name}={shlex.quote(variables[name])}" for name in _NEEDED if name in variables),
        "printf _kernel_cu > kernel.module_id",
        f"({' && '.join(steps[2 : len(_ORDER)])}) > device.log 2>&1 &",
        *steps[:2],  # most errors show in both passes, and these end the script
        "status=0; wait $! || status=$?; cat device.log; [ $status = 0 ] || exit $status",
        *steps[len(_ORDER) :],
    ]
    return ["sh", "-c", "\n".join(script)]
