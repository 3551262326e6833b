"""The rewrite that recomputes an activation function in the backward pass."""

import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import eps, error, planned, rand

import amptool

ARGS = rand(0, 16, 8), rand(1), rand(2, 8)


def mlp(activation):
    return lambda x, w, b: activation(x @ w + b) @ w


def gradients(fn):
    return jax.jit(jax.value_and_grad(lambda *args: jnp.sum(fn(*args) ** 2), (0, 1, 2)))(*ARGS)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("approximate", [True, False])
@pytest.mark.parametrize("around", [lambda f: f, jax.jit])
def test_gelu_saves_only_its_16_bit_input(around, approximate, level):
    fn = around(mlp(functools.partial(jax.nn.gelu, approximate=approximate)))
    wrapped = amptool.autocast(fn, level, "float16", rewrites="recompute")
    assert [rewrite.name for rewrite in wrapped.explain(*ARGS).rewrites] == ["recompute"]
    assert error(gradients(wrapped), gradients(fn)) < 3 * eps("float16")
    saved = [x for x in jax.tree.leaves(jax.vjp(wrapped, *ARGS)[1]) if x.shape == (16, 8)]
    # The inputs of the first matmul, the activation and the second matmul.
    assert [x.dtype for x in saved] == [jnp.float16] * 3


def test_the_cube_stays_float32():
    wrapped = amptool.autocast(mlp(jax.nn.gelu), "O2", rewrites="recompute")
    assert planned(wrapped, "integer_pow", *ARGS) == ["float32"]


@pytest.mark.parametrize(
    "fn",
    [
        mlp(jnp.tanh),
        jax.checkpoint(mlp(jax.nn.gelu)),
        amptool.full_precision(mlp(jax.nn.gelu)),
        lambda x, w, b: (lambda t: (2 * t, t))(jnp.tanh(x @ w)),
        lambda x, w, b: jax.nn.gelu(x) @ w,
    ],
)
def test_left_alone(fn):
    assert amptool.autocast(fn, rewrites="recompute").explain(*ARGS).rewrites == ()


@pytest.mark.parametrize(
    ("rows", "level", "count"), [(16, "O2", 0), (2**20, "O2", 1), (2**20, "OD", 0)]
)
def test_applies_by_default_to_large_activations(rows, level, count):
    wrapped = amptool.autocast(mlp(jax.nn.gelu), level, device="gpu")
    assert (
        len(wrapped.explain(jax.ShapeDtypeStruct((rows, 8), "float32"), *ARGS[1:]).rewrites)
        == count
    )
