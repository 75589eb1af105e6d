import os
import shutil
import sys
import tempfile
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


def pytest_configure(config):
    """Compiling is most of the tests' time. So XLA optimises little, and all processes share what
    they compile. The workers and the scripts that tests start inherit both settings."""
    if hasattr(config, "workerinput"):
        return
    cache = tempfile.mkdtemp()
    config.add_cleanup(lambda: shutil.rmtree(cache))
    # With a limit on its size, JAX locks the cache while it writes.
    settings = {"jax_compilation_cache_dir": cache, "jax_compilation_cache_max_size": 2**32}
    for name, value in settings.items():
        if name.upper() not in os.environ:
            os.environ[name.upper()] = str(value)
            jax.config.update(name, value)
    flags = "--xla_backend_optimization_level=0 "
    if jax.__version_info__ < (0, 11):
        flags += "--xla_cpu_use_fusion_emitters=false "
    os.environ["XLA_FLAGS"] = flags + os.environ.get("XLA_FLAGS", "")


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
