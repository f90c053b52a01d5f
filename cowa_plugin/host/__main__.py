"""`python -m cowa_plugin.host SCRIPT [ARGUMENT...]`: run an unmodified TLlib script after `install`."""

import runpy
import sys
from pathlib import Path

from cowa_plugin.host import install

if __name__ == "__main__":
    del sys.argv[0]
    if not (sys.argv and Path(sys.argv[0]).is_file()):
        sys.exit("usage: python -m cowa_plugin.host SCRIPT [ARGUMENT...], where SCRIPT is a Python file")
    install()
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))  # TLlib's scripts import their `utils.py`.
    runpy.run_path(sys.argv[0], run_name="__main__")
