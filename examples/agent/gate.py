"""A gate for CI: judge a kernel through `cuco-ray eval --json`.

python examples/agent/gate.py WORKLOAD KERNEL.cu [--at-least 1.05] [flags of eval]

Exits with 0 if the kernel is right (and fast enough), 1 if it needs more work, and 2 if it could not be judged.
It needs only the `cuco-ray` command, so it ports to any language.
"""

import argparse
import json
import subprocess
import sys


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("kernel")
    parser.add_argument("--at-least", type=float, help="the measured speed-up that its whole interval must reach")
    arguments, flags = parser.parse_known_args()

    command = ["cuco-ray", "eval", arguments.workload, arguments.kernel, "--json", *flags]
    verdict = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)

    if verdict["status"] == "error":
        print(f"NOT JUDGED, through no fault of the kernel: {verdict['message']}")
        return 2
    if verdict["status"] == "rejected":
        print(f"WRONG, at stage {verdict['stage']}: {verdict['message']}")
        return 1
    if arguments.at_least is None:
        print(f"RIGHT, on {verdict['topology']}")
        return 0
    if verdict["timing"] != "measured" or verdict["ci"] is None:
        print(f"RIGHT, but its speed was not measured on {verdict['topology']}")
        return 2
    low, high = verdict["ci"]
    fast_enough = low >= arguments.at_least
    print(f"{'FAST ENOUGH' if fast_enough else 'TOO SLOW'}: {low:.3f}x to {high:.3f}x. {verdict['message']}")
    return 0 if fast_enough else 1


if __name__ == "__main__":
    sys.exit(main())
