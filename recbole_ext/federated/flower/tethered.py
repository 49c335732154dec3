"""`python -m ...tethered PID PROGRAM ARGUMENT...` runs one of Flower's programs until that process ends."""

import sys
from importlib import metadata

from flwr.supercore.app_utils import start_parent_process_monitor

if __name__ == "__main__":
    start_parent_process_monitor(int(sys.argv[1]))
    sys.argv = sys.argv[2:]
    sys.exit(metadata.distribution("flwr").entry_points[sys.argv[0]].load()())
