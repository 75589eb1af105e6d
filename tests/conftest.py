import sys
from pathlib import Path

import jax
import pytest
from jaxtyping import install_import_hook

# The kernels' shape annotations are checked whenever a test traces them.
KERNELS = [
    "inference.xla.chain",
    "inference.xla.scaled",
    "planning.point_based",
]
if sys.version_info < (3, 15):  # where the hook of jaxtyping 0.3 does not work
    install_import_hook([f"omle_jax.{name}" for name in KERNELS], "beartype.beartype")

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture
def public_data():
    """The folder of public models and logs, which the project does not ship."""
    if not DATA.is_dir():
        pytest.skip("the public data is absent")
    return DATA


@pytest.fixture(params=["float32", "float64"])
def tolerance(request):
    """Runs a test in each precision, and gives the relative error to allow."""
    with jax.enable_x64(request.param == "float64"):
        yield 1e-9 if request.param == "float64" else 1e-4
