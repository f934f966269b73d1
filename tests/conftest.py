import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

SHARED = Path(__file__).parents[2] / "shared"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _compilation_cache(tmp_path_factory):
    """Compiling is most of the suite's time, so workers and subprocesses share the results."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="module", autouse=True)
def _release_compiled_code():
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "cases.json").exists():
        pytest.skip("the folder of reference cases and public data is not beside this checkout")
    return SHARED


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
