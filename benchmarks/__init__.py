"""Speed and memory, beside the peers that are installed. Run `python -m benchmarks --help`."""

import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the runner and its job share a GPU
