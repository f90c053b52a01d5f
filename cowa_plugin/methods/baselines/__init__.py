"""TLlib's methods in this package's training loop. Each imports its TLlib loss when it is instantiated."""

# isort: off
from cowa_plugin.methods.baselines import dann, cdan, mmd, mdd, mcd, mcc, afn, bsp, pada, iwan, osbp  # noqa: F401
