import gc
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

# A worker takes a whole file, whose tests share traces and fixtures. These go first, so that quick
# files even out the end. The first clears JAX's caches, and the second fills them for others.
SLOW_FILES = [
    f"test_{name}"
    for name in (
        "kernels", "finding", "sharding", "learners", "train", "docs", "search", "measurements",
        "fit", "native", "example", "checkpoints", "cli",
    )
]  # fmt: skip

# The library compiles its searches at level 1, as level 0 runs four times slower. Without these
# steps, level 1 takes two thirds of the time. LLVM exits on an option that it does not know.
LEAN_LLVM = [
    "xla_cpu_disable_loop_unrolling",
    "xla_cpu_disable_slp_vectorizer",
    "-force-vector-interleave=1",
    "-enable-epilogue-vectorization=false",
    "-enable-misched=false",
    "-disable-cgp",
    "-disable-lsr",
    "-fast-isel",
]


def pytest_configure(config):
    """Compiling is most of the tests' time. So XLA optimises little, and all processes share what
    they compile. The workers and the scripts that tests start inherit these settings."""
    gc.set_threshold(50_000)  # a trace makes many objects, and keeps them
    if hasattr(config, "workerinput"):
        return
    cache = tempfile.mkdtemp()
    config.add_cleanup(lambda: shutil.rmtree(cache))
    settings = {
        "jax_compilation_cache_dir": cache,
        # With a limit on its size, JAX locks the cache while it writes. It also lists every entry
        # then, so the thousands of tiny programs stay out.
        "jax_compilation_cache_max_size": 2**32,
        "jax_persistent_cache_min_compile_time_secs": 0.1,
        "jax_traceback_in_locations_limit": 0,
    }
    for name, value in settings.items():
        if name.upper() not in os.environ:
            os.environ[name.upper()] = str(value)
            jax.config.update(name, value)
    flags = "--xla_backend_optimization_level=0 "
    if jax.__version_info__ < (0, 11):
        flags += "--xla_cpu_use_fusion_emitters=false "
        flags += f"--xla_backend_extra_options={','.join(LEAN_LLVM)} "
    os.environ["XLA_FLAGS"] = flags + os.environ.get("XLA_FLAGS", "")


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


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
