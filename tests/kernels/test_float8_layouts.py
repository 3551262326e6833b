"""The kernel for both float8 layouts: interpreted and lowered on a CPU, and run on a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import error

import amptool
from amptool import devices
from amptool.compat import HAS_MOSAIC_KERNELS
from amptool.kernels.float8 import layouts, operand
from amptool.kernels.float8.quantize import E4M3, E5M2
from amptool.transforms.planning.products import float8

pytestmark = pytest.mark.skipif(not HAS_MOSAIC_KERNELS, reason="needs jax 0.11.2")
HOPPER = amptool.Device("hopper", platform="cuda", compute_capability=9.0)
on_hopper = pytest.mark.skipif(devices.cuda_capabilities()[:1] != [9], reason="needs a Hopper GPU")
each_scaling = pytest.mark.parametrize("scaling", ["tensor", "row"])


@pytest.fixture(params=["interpreted", pytest.param("gpu", marks=[pytest.mark.gpu, on_hopper])])
def kernel(request, monkeypatch):
    if request.param == "interpreted":
        request.getfixturevalue("on_cpu")
        monkeypatch.setattr(layouts, "FusedOp", functools.partial(layouts.FusedOp, interpret=True))


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(float8, "SMALLEST_SIDE", 0)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def by_numpy(x, dtype, shared, least=0):
    x = np.where(np.isfinite(x), x, np.nan).astype(np.float64)
    largest = np.nanmax(np.abs(x), shared, keepdims=True) / float(jnp.finfo(dtype).max)
    scale = np.maximum(2.0 ** np.frexp(largest)[1], least)
    return (x / scale).astype(dtype).astype(np.float64) * scale


@pytest.mark.parametrize(
    ("source", "dtype", "scaling"),
    [
        ("float32", E4M3, "tensor"),
        ("float32", E4M3, "row"),
        ("bfloat16", E5M2, "tensor"),
        ("bfloat16", E4M3, "row"),
        ("float16", E5M2, "tensor"),
    ],
)
def test_both_layouts_are_exactly_numpys(kernel, source, dtype, scaling):
    x = (normal(0, 4, 64, 384) * np.exp(2 * normal(1, 4, 64, 384))).astype(jnp.dtype(source))
    x[0, 3, 5], x[2, 7, 300], x[3, 1, 130], x[1, 9] = np.inf, -np.inf, np.nan, 0
    sums = {summed: summed if scaling == "row" else (0, 1, 2) for summed in [(2,), (0, 1)]}

    def both_layouts(x):
        both = operand.Operand(x, dtype)
        return [both.summed_over(*axes) for axes in sums.items()]

    assert re.search("mosaic_gpu|callback", jax.jit(both_layouts).lower(x).as_text())
    expected = [by_numpy(x.astype(np.float32), dtype, shared) for shared in sums.values()]
    straight, turned = (
        np.float64(values) * scale for values, scale in jax.device_get(jax.jit(both_layouts)(x))
    )
    np.testing.assert_array_equal(straight, expected[0])
    np.testing.assert_array_equal(turned, expected[1].transpose(2, 0, 1))


def sampled_scale(x):
    return 4 * 2.0 ** np.frexp(np.abs(x[::32]).max() / 448)[1]


def check_sampled(x, run):
    def both_layouts(x):
        both = operand.Operand(x, E4M3)
        return [both.summed_over((axis,), (0, 1)) for axis in (1, 0)]

    straight, turned = jax.device_get(run(jax.jit(both_layouts), x))
    expected = by_numpy(x, E4M3, None, sampled_scale(x))
    np.testing.assert_array_equal(np.float64(straight.values) * straight.scale, expected)
    np.testing.assert_array_equal(np.float64(turned.values) * turned.scale, expected.T)
    return straight.scale.item()


@pytest.mark.parametrize(("outlier", "is_guessed"), [(6, True), (np.inf, True), (-3e3, False)])
def test_large_weights_are_cast_again_if_their_sample_misses(
    kernel, monkeypatch, outlier, is_guessed
):
    monkeypatch.setattr(operand, "SAMPLED_FROM", 0)
    monkeypatch.setattr("amptool.kernels.float8.cast_kernel._RESIDENT", 4)
    x = normal(0, 192, 128)
    x[97, 70] = outlier
    assert (check_sampled(x, lambda fn, x: fn(x)) == sampled_scale(x)) == is_guessed


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("outlier", [1, 3e3])
def test_weights_of_a_real_size(outlier):
    x = normal(0, 2048, 4096 + 64)
    x[97, 70] = outlier
    check_sampled(x, lambda fn, x: fn(x))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_mesh_changes_no_sample(monkeypatch, kind):
    monkeypatch.setattr(operand, "SAMPLED_FROM", 0)
    with jax.set_mesh(cpu_mesh(kind)):
        check_sampled(normal(0, 192, 128), lambda fn, x: fn(jax.device_put(x, jax.P(("d", "m")))))


@pytest.mark.parametrize("outlier", [6, -3e3])
@pytest.mark.parametrize("spec", [jax.P("d", "m"), jax.P(("d", "m"))], ids=str)
def test_shards_agree_on_the_guess_and_on_a_miss(monkeypatch, outlier, spec):
    """The interpreter has one device, so plain ops stand in for the two kernels."""

    def cast(x, stacked, scales, dtype, interpret, measure=False):
        both = [(x / scales[0]).astype(dtype), (x / scales[1]).astype(dtype).T]
        return both + [jnp.abs(x).max(1)] * measure

    monkeypatch.setattr("amptool.kernels.float8.cast_kernel.cast", cast)
    monkeypatch.setattr(
        "amptool.kernels.float8.cast_kernel.recast",
        lambda x, used, scale, results, interpret: cast(x, 1, (scale, scale), E4M3, interpret),
    )
    monkeypatch.setattr(layouts, "FusedOp", functools.partial(layouts.FusedOp, interpret=True))
    monkeypatch.setattr(operand, "SAMPLED_FROM", 0)
    x = normal(0, 256, 128)
    x[97, 70], x[224, 3] = outlier, 20
    with jax.set_mesh(cpu_mesh("Explicit")):
        check_sampled(x, lambda fn, x: fn(jax.device_put(x, spec)))


def cpu_mesh(kind):
    kinds = (jax.sharding.AxisType[kind],) * 2
    return jax.make_mesh((2, 2), ("d", "m"), kinds, devices=jax.devices("cpu"))


def both_passes(scaling, fn=lambda x, w: x @ w):
    def run(x, w, g):
        wrapped = amptool.autocast(fn, "O2", float8=scaling, device=HOPPER)
        y, backward = jax.vjp(wrapped, x, w)
        return y, *backward(g)

    return jax.jit(run)


ARRAYS = normal(0, 2, 128, 128), normal(1, 128, 256), normal(2, 2, 128, 256)
ARRAYS = tuple(x.astype(jnp.bfloat16).astype(np.float32) for x in ARRAYS)


def expected_passes(scaling, arrays=ARRAYS):
    def matmul(a, b, dtype=E4M3):
        if scaling == "row":
            return by_numpy(a, E4M3, 1) @ by_numpy(b, E4M3, 0)
        return by_numpy(a, dtype, None) @ by_numpy(b, E4M3, None)

    x, w, g = (a.reshape(-1, a.shape[-1]) for a in arrays)
    products = matmul(x, w), matmul(g, w.T, E5M2), matmul(g.T, x, E5M2).T
    return [y.reshape(arrays[i].shape) for y, i in zip(products, (2, 0, 1), strict=True)]


@each_scaling
def test_a_matmul_and_its_gradients_read_them(kernel, any_size, scaling):
    assert max(map(error, both_passes(scaling)(*ARRAYS), expected_passes(scaling))) < 3e-3


def experts(x, w):
    return jnp.einsum("end,edf->enf", x, w)


def stacks_and_their_passes(scaling):
    """Each expert has the same largest values, so that a scale for all is the scale of each."""
    x, w, g = ARRAYS[0].reshape(2, 2, 64, 128), ARRAYS[1], ARRAYS[2].reshape(2, 2, 64, 256)
    each = [(x[0, 0], w, g[0, 0]), (-x[0, 0, ::-1], w[::-1], g[0, 0, :, ::-1])]
    results = (expected_passes(scaling, arrays) for arrays in each)
    return [[np.stack(own) for own in zip(*group, strict=True)] for group in (each, results)]


@each_scaling
@pytest.mark.parametrize("sampled_from", [0, 2**23])
def test_a_stack_of_experts_reads_them(kernel, any_size, monkeypatch, scaling, sampled_from):
    monkeypatch.setattr(operand, "SAMPLED_FROM", sampled_from)
    args, expected = stacks_and_their_passes(scaling)
    run = both_passes(scaling, experts)
    assert max(map(error, run(*args), expected)) < 3e-3
    assert re.search("mosaic_gpu|callback", run.lower(*args).as_text())


@each_scaling
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_experts_are_split_over_devices(any_size, scaling, kind):
    args, expected = stacks_and_their_passes(scaling)
    with jax.set_mesh(cpu_mesh(kind)):
        actual = both_passes(scaling, experts)(*jax.device_put(args, jax.P("d")))
    assert max(map(error, actual, expected)) < 3e-3


@each_scaling
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_they_keep_their_sharding_on_a_mesh(any_size, scaling, kind):
    with jax.set_mesh(cpu_mesh(kind)):
        args = jax.device_put(ARRAYS, (jax.P("d"), jax.P(None, "m"), jax.P("d", None, "m")))
        actual = both_passes(scaling)(*args)
    assert max(map(error, actual, expected_passes(scaling))) < 3e-3


def lowered(scaling, *args):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        return both_passes(scaling).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@each_scaling
def test_each_array_has_one_kernel_and_each_matmul_an_algorithm(any_size, scaling):
    text = lowered(scaling, *ARRAYS)
    assert text.count("custom_call @mosaic_gpu") == 3
    assert sorted(re.findall(r"allow_imprecise_accumulation = (\w+)", text)) == [
        "false",
        "false",
        "true",
    ]


def test_only_the_sum_over_tokens_is_slow_in_a_later_layer(any_size, monkeypatch):
    monkeypatch.setattr(float8, "_output_layers", lambda flow: set())
    traced = both_passes("tensor", second_layer("torch")).trace(ARRAYS[0], ARRAYS[1].T, ARRAYS[2])
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    found = re.findall(r"allow_imprecise_accumulation = (\w+).*-> tensor<([\dx]+)x", text)
    assert sorted(found) == [("false", "256x128"), ("true", "2x128x128"), ("true", "2x128x256")]


def second_layer(kind):
    """A layer that reads an activation, with weights of shape [out, in]."""
    forms = {
        "torch": lambda x, w: x @ w.T,
        "equinox": jax.vmap(jax.vmap(lambda x, w: w @ x, (0, None)), (0, None)),
    }
    identity = amptool.full_precision(functools.partial(jnp.matmul, precision="highest"))
    return lambda x, w: forms[kind](identity(x, jnp.eye(128)), w)


@each_scaling
@pytest.mark.parametrize("kind", ["torch", "equinox"])
def test_transposed_layers_are_read_and_written_as_they_are_stored(
    any_size, monkeypatch, kind, scaling
):
    monkeypatch.setattr(float8, "_output_layers", lambda flow: set())
    run, (x, w, g) = both_passes(scaling, second_layer(kind)), ARRAYS
    y, dx, dw = run(x, w.T, g)
    assert max(map(error, (y, dx, dw.T), expected_passes(scaling))) < 3e-3
    text = run.trace(x, w.T, g).lower(lowering_platforms=("cuda",)).as_text()
    results = re.findall(r"dot_general.*f8.*-> tensor<([\dx]+)x", text)
    assert sorted(results) == ["256x128", "2x128x128", "2x128x256"]


def test_other_sizes_and_other_chips_get_plain_ops(any_size, monkeypatch):
    assert "mosaic_gpu" not in lowered(
        "tensor", normal(0, 96, 128), normal(1, 128, 96), normal(2, 96, 96)
    )
    monkeypatch.setattr(devices, "cuda_capabilities", lambda: [10.0])
    assert "mosaic_gpu" not in lowered("tensor", *ARRAYS)


@pytest.mark.gpu
@on_hopper
def test_xla_calls_cublas_and_rounds_nothing_itself(any_size):
    text = both_passes("tensor").lower(*ARRAYS).compile().as_text()
    assert text.count('target="__cublas$lt$matmul$f8"') == 3
    assert not re.search(r"= f8\S+ (convert|transpose)\(", text)


def test_the_reports_see_the_rounding(any_size):
    wrapped = amptool.autocast(lambda x, w: (x @ w).sum(), "O2", float8=True, device=HOPPER)
    x, w = ARRAYS[0].copy(), ARRAYS[1]
    x[0, 0, 0] = 1e6
    report = amptool.check_numerics(jax.grad(wrapped, 1))(x, w)
    assert max(op.underflow for op in report.ops if op.dtype == E4M3) > 0.99
    assert (
        amptool.collect_operator_stats(jax.grad(wrapped, (0, 1)))(x, w)["dot_general"].float8 == 3
    )
