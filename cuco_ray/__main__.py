import sys
from pathlib import Path

# `python -m` puts the current folder first, where a fractions.py of the user's would replace Python's own.
if not sys.flags.safe_path and Path(sys.path[0]).resolve() != Path(__file__).resolve().parents[1]:
    del sys.path[0]

from cuco_ray.cli import main

sys.exit(main())
