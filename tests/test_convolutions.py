"""The transposed-convolution rewrite, and 3-D convolutions against PaddlePaddle's results."""

import functools
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import every_dtype, lowered_products, rand
from jax import lax

import amptool
from amptool.testing import check_grad, check_output

DATA = pathlib.Path(__file__).parent / "data"


def random_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, groups = seed % 3 + 1, int(rng.choice([1, 1, 2]))
    strides = rng.integers(1, 4, rank)
    strides[rng.integers(rank)] = rng.integers(2, 5)
    kernel = np.minimum(rng.integers(1, 6, rank), strides if seed % 4 == 0 else 5)
    dilation = rng.choice([1, 1, 1, 2], rank)
    padding = rng.integers(-1, 5, (rank, 2))
    sizes = rng.integers(2, 5, rank)
    span = (kernel - 1) * dilation + 1
    padding[:, 1] = np.maximum(padding[:, 1], span - (sizes - 1) * strides - 1 - padding[:, 0])
    lhs, rhs, out = (tuple(rng.permutation(rank + 2).tolist()) for _ in range(3))
    x = jnp.transpose(rand(seed, 2, 2 * groups, *sizes), np.argsort(lhs))
    w = jnp.transpose(rand(seed + 1, 3 * groups, 2, *kernel), np.argsort(rhs))
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=(1,) * rank,
        padding=padding.tolist(),
        lhs_dilation=strides.tolist(),
        rhs_dilation=dilation.tolist(),
        dimension_numbers=lax.ConvDimensionNumbers(lhs, rhs, out),
        feature_group_count=groups,
        precision="highest",
    )
    return convolve, x, w


def with_gradients(fn, x, w):
    y, pullback = jax.vjp(fn, x, w)
    return y, *pullback(rand(5, *y.shape))


@pytest.mark.filterwarnings("ignore:autocast put no matmul")
@pytest.mark.parametrize("seed", range(36))
def test_rewrite_is_exact_in_float32(seed):
    convolve, x, w = random_convolution(seed)
    wrapped = amptool.autocast(convolve, rewrites="conv_transpose")
    assert [rewrite.name for rewrite in wrapped.explain(x, w).rewrites] == ["conv_transpose"]
    actual, expected = jax.jit(lambda: [with_gradients(f, x, w) for f in (wrapped, convolve)])()
    for a, e in zip(actual, expected, strict=True):
        assert a.shape == e.shape
        assert np.linalg.norm(a - e) <= 1e-6 * np.linalg.norm(e)


@pytest.mark.parametrize(("kernel", "form"), [(2, "matmul"), (3, "polyphase"), (4, "polyphase")])
def test_3d_with_stride_2_is_rewritten_on_gpus(kernel, form):
    layer, x = linen.ConvTranspose(4, (kernel,) * 3, (2, 2, 2)), rand(0, 1, 3, 3, 3, 4)
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)
    wrapped = amptool.autocast(layer.apply, "OD", device="gpu")
    (rewrite,) = wrapped.explain(variables, x).rewrites
    assert form in rewrite.reason
    gradient = jax.value_and_grad(lambda v, x: wrapped(v, x).sum(), (0, 1))
    assert lowered_products(gradient, variables, x) == ["bfloat16"] * 3
    assert "lhs_dilate = [2" not in jax.jit(gradient).lower(variables, x).as_text()


def upsample(x, w):
    return lax.conv_transpose(x, w, (2,), "VALID")


def test_the_rewrite_respects_regions_and_lists():
    x, w = rand(0, 1, 4, 4), rand(1, 2, 4, 4)
    plan = amptool.autocast(amptool.full_precision(upsample), device="gpu").explain(x, w)
    assert (plan.rewrites, len(plan.declined)) == ((), 1)
    listed = amptool.autocast(upsample, custom_black_list="dot_general", device="gpu")
    assert "dot_general" not in amptool.collect_operator_stats(listed)(x, w)


def paddle_convolution(transposed, args, resolved):
    layout = args["data_format"]
    stride, dilation, groups = resolved["stride"], resolved["dilation"], args["groups"]
    convolve = functools.partial(
        lax.conv_general_dilated,
        rhs_dilation=dilation,
        dimension_numbers=(layout, "OIDHW", layout),
        feature_group_count=groups,
    )

    def forward(x, w):
        return convolve(x, w, stride, resolved["padding"])

    def backward(x, w):
        kernel = w.shape[2:]
        w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
        w = jnp.flip(w.reshape(-1, *w.shape[2:]), (2, 3, 4))
        padding = [
            (d * (k - 1) - low, d * (k - 1) - high + extra)
            for k, d, (low, high), extra in zip(
                kernel, dilation, resolved["padding"], resolved["output_padding"], strict=True
            )
        ]
        return convolve(x, w, (1, 1, 1), padding, lhs_dilation=stride)

    return backward if transposed else forward


CASES = [
    pytest.param(op, name, settings, id=f"{op}-{name}")
    for op in ("conv3d", "conv3d_transpose")
    for name, settings in json.loads((DATA / f"{op}.json").read_text()).items()
]


@every_dtype
@pytest.mark.parametrize(("op", "name", "settings"), CASES)
def test_3d_convolutions_match_paddle(op, name, settings, dtype):
    with np.load(DATA / f"{op}.npz") as arrays:
        x, w, y, dy, dx, dw = (
            arrays[f"{name}/{key}"].astype(np.float32) for key in ("x", "w", "y", "dy", "dx", "dw")
        )
    fn = paddle_convolution(op == "conv3d_transpose", **settings)
    rewritten = op == "conv3d_transpose" and max(settings["resolved"]["stride"]) > 1
    for rewrites in [False, "conv_transpose"][: 1 + rewritten]:
        plan = amptool.autocast(fn, dtype=dtype, rewrites=rewrites).explain(x, w)
        assert len(plan.rewrites) == bool(rewrites)
        assert plan.low_precision_flops == (name != "pointwise_groups")  # That one sums nothing.
        options = {"dtype": dtype, "rewrites": rewrites}
        check_output(jax.jit(fn), x, w, expected=y, **options)
        check_grad(jax.jit(fn), x, w, cotangent=dy, expected=(dx, dw), **options)
