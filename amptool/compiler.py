"""XLA options that were measured to help mixed precision."""

from typing import Any

from . import devices


def compiler_options(device: Any = None) -> dict[str, Any]:
    """Options for `jax.jit(..., compiler_options=...)`, or `{}` where none help.

    On NVIDIA GPUs, XLA lays 3-D convolutions out channels-first, and cuDNN converts back around
    every call. These options keep them channels-last.

    Args:
        device: A name, a `jax.Device` or a `Device`. By default, JAX's default back end.

    Example:
        >>> import amptool
        >>> amptool.compiler_options("gpu")
        {'xla_gpu_force_conv_nhwc': True}
        >>> amptool.compiler_options("cpu")
        {}
    """
    return {"xla_gpu_force_conv_nhwc": True} if devices.resolve(device).platform == "cuda" else {}
