"""Kinds of device: what each cannot do, and how to compile for it."""

import dataclasses
import functools
import importlib.metadata
import os
import pathlib
import re
import types
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from rich.table import Table
from rich.text import Text

from . import display, ops, options

ENTRY_POINTS = "amptool.devices"
BLACK_LIST_VARIABLE = "CUSTOM_DEVICE_BLACK_LIST"

Ops = str | Iterable[str]


@dataclasses.dataclass(frozen=True, init=False)
class Device:
    """A kind of device, described by what it cannot do.

    Args:
        name: What `device=` calls it, once it is registered.
        platform: Its JAX platform, such as "cuda". If given, JAX is asked which ops have no
            lowering there, on top of `missing`.
        unsupported: For each 16-bit dtype, the ops that have no kernel in it and run in float32.
            Linear algebra and FFTs are always among them.
        missing: The ops that have no kernel at all, and run on the CPU.
        cpu_ops: The ops that have a kernel, but are to run on the CPU all the same.
        compute_capability: With `platform="cuda"`, the chip to choose kernels for, such as 9.0 for
            Hopper. By default it is the GPU that is here, or Hopper if there is none.

    Example:
        >>> import amptool, jax.numpy as jnp
        >>> npu = amptool.Device("npu", unsupported={"bfloat16": "dot_general"}, missing=["sort"])
        >>> wrapped = amptool.autocast(lambda x: jnp.sort(x), device=npu)
        >>> [d.on_cpu for d in wrapped.explain(jnp.ones(3)).decisions]
        [True]
    """

    name: str
    platform: str | None
    unsupported: Mapping[np.dtype[Any], frozenset[str]] = dataclasses.field(hash=False)
    missing: frozenset[str]
    cpu_ops: frozenset[str]
    compute_capability: float | None = None

    def __init__(
        self,
        name: str,
        *,
        platform: str | None = None,
        unsupported: Mapping[Any, Ops] = types.MappingProxyType({}),
        missing: Ops = (),
        cpu_ops: Ops = (),
        compute_capability: float | str | None = None,
    ) -> None:
        if not (isinstance(name, str) and name.strip()):
            raise ValueError(f"A device's name must be a string that is not empty, got {name!r}.")
        if not isinstance(unsupported, Mapping):
            raise ValueError(
                f"unsupported maps a dtype to its ops, as in {{'bfloat16': ['tanh']}}, got"
                f" {unsupported!r}."
            )
        lacking = dict.fromkeys(options.LOW_DTYPES.values(), ops.FLOAT32_ONLY)
        for dtype, listed in unsupported.items():
            lacking[options.low_dtype(dtype)] |= ops.parse("unsupported", listed)
        platform = platform.strip() if platform else None
        platform = _PLATFORMS.get((platform or "").lower(), platform)
        vars(self).update(
            name=name.strip().lower(),
            platform=platform,
            unsupported=lacking,
            missing=ops.parse("missing", missing),
            cpu_ops=ops.parse("cpu_ops", cpu_ops),
            compute_capability=_parse_capability(compute_capability, platform),
        )

    def lacks(self, op: str, dtype: np.dtype[Any] | None) -> bool:
        """Whether the device has no kernel for `op` in this dtype."""
        return dtype is not None and op in self.unsupported.get(dtype, ())


def _parse_capability(given: Any, platform: str | None) -> float | None:
    if given is None:
        return None
    if not re.fullmatch(r"([1-9]|1\d)(\.\d)?", str(given).strip()):
        raise ValueError(
            "compute_capability must be a version such as 8.0 (Ampere) or 9.0 (Hopper), got"
            f" {given!r}."
        )
    if platform != "cuda":
        raise ValueError(
            f"compute_capability describes NVIDIA GPUs, got platform={platform!r}. Pass"
            " platform='cuda' with it."
        )
    return float(given)


HOPPER = 9.0
_PLATFORMS = {"cpu": "cpu", "gpu": "cuda", "cuda": "cuda", "rocm": "rocm", "tpu": "tpu"}
CPU = Device("cpu", platform="cpu")
_BUILT_IN = {
    "cpu": CPU,
    "gpu": Device(
        "gpu",
        platform="cuda",
        unsupported={"float16": "triangular_solve"},
        missing=("schur", "hessenberg"),
    ),
    "rocm": Device("rocm", platform="rocm", missing=("schur", "hessenberg")),
    "tpu": Device("tpu", platform="tpu", missing=("schur", "hessenberg", "eig", "tridiagonal")),
}
_registered = dict(_BUILT_IN)


def register_device(device: Device) -> Device:
    """Makes a device known by its name, in place of any other of that name. Returns it.

    A package can do the same by naming a `Device` under the entry-point group "amptool.devices".

    Example:
        >>> import amptool
        >>> _ = amptool.register_device(amptool.Device("my_npu", missing="sort"))
        >>> "sort" in amptool.op_support("my_npu", "float32").unsupported
        True
    """
    if not isinstance(device, Device):
        raise TypeError(f"register_device takes an amptool.Device, got {device!r}.")
    _registered[device.name] = device
    return device


def _plug_ins() -> dict[str, importlib.metadata.EntryPoint]:
    return {e.name.lower(): e for e in importlib.metadata.entry_points(group=ENTRY_POINTS)}


def _named(name: object) -> Device:
    key = name.strip().lower() if isinstance(name, str) else None
    if key == "cuda" and key not in _registered:
        key = "gpu"
    if key not in _registered:
        plug_ins = _plug_ins()
        key = options.choose("device", name, [*_registered, *plug_ins])
        loaded = plug_ins[key].load()
        _registered[key] = register_device(loaded() if callable(loaded) else loaded)
    return _registered[key]


def resolve(device: Any) -> Device:
    """The device that a user's `device=` means. None is JAX's default one."""
    if isinstance(device, Device):
        return device
    if device is None:
        device = jax.default_device.value or jax.local_devices()[0]
    if not isinstance(device, jax.Device):
        return _named(device)
    platform = device.platform
    if platform == "gpu" and "rocm" in device.client.platform_version:
        platform = "rocm"
    if platform.lower() in _registered or platform.lower() in _plug_ins():
        return _named(platform)
    described = (known for known in _registered.values() if known.platform == platform)
    return next(described, None) or register_device(Device(platform, platform=platform))


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Whether this machine's processor has bfloat16 instructions. Only Linux tells."""
    description = pathlib.Path("/proc/cpuinfo")
    return description.exists() and bool(
        re.search(r"\b(avx512_|amx_)bf16\b", description.read_text())
    )


def cuda_capabilities() -> list[float]:
    """The compute capability of each NVIDIA GPU that this process has. Hopper's is 9."""
    try:
        return [float(gpu.compute_capability) for gpu in jax.local_devices(backend="cuda")]
    except RuntimeError:
        return []


def multiprocessors() -> int:
    """How many this process's NVIDIA GPUs each have. With no GPU, as many as an H100."""
    gpus = jax.local_devices(backend="cuda") if cuda_capabilities() else ()
    return min((gpu.core_count for gpu in gpus), default=132)


def capability_of(device: Device) -> float | None:
    """The compute capability to plan for. None unless the device is an NVIDIA GPU."""
    if device.platform != "cuda":
        return None
    return device.compute_capability or min(cuda_capabilities(), default=HOPPER)


def black_list_from_environment() -> frozenset[str]:
    """The ops that CUSTOM_DEVICE_BLACK_LIST names."""
    listed = set()
    for name in options.name_list(
        BLACK_LIST_VARIABLE, os.getenv(BLACK_LIST_VARIABLE, "").split(",")
    ):
        if op := ops.lookup(name):
            listed.add(op)
        else:
            warnings.warn(
                f"{BLACK_LIST_VARIABLE} has the unknown op {name!r}, which is ignored."
                f"{ops.hint(name)} Separate ops with commas.",
                stacklevel=4,
            )
    return frozenset(listed)


class OpSupport(NamedTuple):
    """Three sets of op names. It prints as a table."""

    all: frozenset[str]
    supported: frozenset[str]
    unsupported: frozenset[str]

    def __rich__(self) -> Table:
        table = Table("", "count", "ops", show_lines=True)
        for name, members in (("unsupported", self.unsupported), ("supported", self.supported)):
            table.add_row(name, str(len(members)), Text(", ".join(sorted(members))))
        return table

    def __repr__(self) -> str:
        return display.as_text(self)

    def _repr_html_(self) -> str:
        return display.as_html(self)


def op_support(device: Any, dtype: Any) -> OpSupport:
    """The ops that run on a device in a dtype, and those that do not.

    An op is unsupported if it has no kernel in that dtype, has none at all, or is black-listed.

    Args:
        device: A name, a `jax.Device` or a `Device`.
        dtype: "bfloat16", "float16" or "float32".

    Example:
        >>> import amptool
        >>> all_ops, supported, unsupported = amptool.op_support("gpu", "float16")
        >>> "dot_general" in supported, "cholesky" in unsupported
        (True, True)
    """
    device = resolve(device)
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
    dtype = jnp.dtype(options.choose("dtype", name, [*options.LOW_DTYPES, "float32"]))
    unsupported = device.unsupported.get(dtype, frozenset()) | device.missing | device.cpu_ops
    if device.name != CPU.name:
        unsupported |= black_list_from_environment()
    return OpSupport(ops.ALL | unsupported, ops.ALL - unsupported, unsupported)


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
    return {"xla_gpu_force_conv_nhwc": True} if resolve(device).platform == "cuda" else {}
