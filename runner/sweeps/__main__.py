"""`python -m runner.sweeps FOLDER` writes a sweep's report again, from the jobs done so far."""

import argparse
from pathlib import Path

from runner.status import guarded
from runner.sweeps.journal import Journal

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m runner.sweeps", description=__doc__)
    parser.add_argument("folder", type=Path, help="the sweep's hydra.sweep.dir")
    raise SystemExit(guarded(Journal(parser.parse_args().folder).report))
