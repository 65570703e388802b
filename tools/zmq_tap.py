#!/usr/bin/env python3
"""Print the messages between a running server's processes. The same as `minivllm tap`."""

import sys

from minivllm.cli import main

if __name__ == "__main__":
    sys.exit(main(["tap", *sys.argv[1:]]))
