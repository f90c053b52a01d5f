"""Equivalent to `cowa run`."""

import sys

from cowa_plugin.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
