import functools

import jax
import pytest

from amptool import devices
from amptool.transforms.rewrites import fusion


@pytest.fixture(params=["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def on_gpu(request, monkeypatch):
    """Runs a test in Pallas's interpreter, and again on a GPU."""
    if request.param == "gpu":
        if devices.cuda_capabilities()[:1] != [9]:
            pytest.skip("needs a Hopper GPU")
    elif jax.default_backend() == "gpu" or jax.__version_info__ < (0, 12):
        pytest.skip("is for a machine with no GPU, and jax 0.12's interpreter")
    else:
        monkeypatch.setattr(fusion, "FusedOp", functools.partial(fusion.FusedOp, interpret=True))
        monkeypatch.setattr(devices, "multiprocessors", lambda: 2)  # So a block has many tiles.
    return request.param == "gpu"
