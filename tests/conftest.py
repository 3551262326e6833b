import importlib.util
import os
import tempfile

# XLA otherwise skips the rounding that a cast asks for, which would hide faults.
flags = ["--xla_allow_excess_precision=false"]
only_cpu = not importlib.util.find_spec("jax_plugins")
if only_cpu:
    # These only shorten compilation, which is most of the suite's time on a CPU.
    flags += [
        "--xla_backend_optimization_level=0",
        "--xla_backend_extra_options="
        "xla_cpu_disable_new_fusion_emitters=true,xla_cpu_disable_tiled_emitter=true",
    ]
os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A float32 matmul is the tests' reference, so keep TF32 out of NVIDIA's libraries.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")

import jax  # noqa: E402
import pytest  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)
if only_cpu:
    # Many tests lower to the same program. The cache lasts for one process.
    cache = tempfile.TemporaryDirectory()
    jax.config.update("jax_compilation_cache_dir", cache.name)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive", action="store_true", help="run the corpus at every level in both dtypes"
    )
    parser.addoption("--pretrained", action="store_true", help="run the tests that download models")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("pretrained") and not item.config.getoption("pretrained"):
        pytest.skip("needs --pretrained")


@pytest.fixture
def on_cpu():
    """Keeps a test on the CPU's devices where the default back end is a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
