"""The only code that imports the host library: `tllib` if it is installed, otherwise `dalib`."""

from cowa_plugin.host.installer import install
from cowa_plugin.host.loader import get_host_library, load, require_tllib

__all__ = ["get_host_library", "install", "load", "require_tllib"]
