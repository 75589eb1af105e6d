"""`omle --version`."""

from omle_jax import __version__
from omle_jax.cli.terminal import Result
from omle_jax.inference.native import kernel_name


def run() -> Result:
    """Name the version, and the CPU kernel in use."""
    return Result([f"omle {__version__}, CPU kernel {kernel_name()}"])
