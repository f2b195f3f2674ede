"""Runs `dist-mars train` as a module: `torchrun ... -m dist_mars.train [overrides]`."""

import sys

from dist_mars.train.launch import launch

if __name__ == "__main__":
    sys.exit(launch(sys.argv[1:]))
