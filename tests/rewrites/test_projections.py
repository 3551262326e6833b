"""The matmuls before an attention kernel stay apart, and read their tokens in 16 bits."""

import re

import jax
import jax.numpy as jnp
import pytest
from helpers import error, rand
from jax.ad_checkpoint import checkpoint_name

import amptool

HOPPER = amptool.Device("hopper", platform="cuda", compute_capability=9.0)
WIDTH, HEADS = 128, 2
PRODUCTS = {
    "tokens first": jnp.matmul,
    "weights first": lambda x, w: jax.lax.dot_general(w, x, (([0], [1]), ([], []))).T,
}


def layers(product):
    def loss(weights, x):
        for layer in weights:
            h = jax.nn.standardize(x)
            q, k, v = (PRODUCTS[product](h, w).reshape(len(x), HEADS, -1) for w in layer)
            x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        return jnp.mean(x**2)

    return loss


def arguments(tokens):
    weights = [[rand(3 * i + j, WIDTH, WIDTH) / 16 for j in range(3)] for i in range(2)]
    return weights, rand(9, tokens, WIDTH)


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("tokens", [WIDTH // 2, 2 * WIDTH])
def test_only_the_weights_pass_the_barrier_in_float32(product, tokens):
    wrapped = amptool.autocast(layers(product), "O2", device=HOPPER)
    text = jax.jit(wrapped).lower(*arguments(tokens)).as_text()
    barriers = re.findall(r"optimization_barrier.* : tensor<(\w+)>, tensor<(\w+)>", text)
    assert list(map(set, barriers)) == [{f"{WIDTH}x{WIDTH}xf32", f"{tokens}x{WIDTH}xbf16"}] * 6


@pytest.mark.parametrize(
    ("kind", "view"),
    [
        ("Explicit", lambda x: jnp.repeat(x, 1, 2)),
        ("Auto", lambda x: jax.lax.with_sharding_constraint(x, jax.P("data"))),
        ("Auto", lambda x: checkpoint_name(x, "projection")),
    ],
)
def test_shardings_and_names_do_not_hide_the_attention(kind, view):
    def attend(weights, x):
        q, k, v = (view((x @ w).reshape(2, -1, HEADS, WIDTH // HEADS)) for w in weights)
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    kinds = (jax.sharding.AxisType[kind],)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), kinds, devices=jax.devices("cpu"))):
        x = jax.device_put(rand(9, 2, 64, WIDTH), jax.P("data"))
        lowered = jax.jit(amptool.autocast(attend, device=HOPPER)).lower(arguments(64)[0][0], x)
    assert lowered.as_text().count("optimization_barrier") == 3


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_generation_loop_casts_the_weights_before_it(product):
    def generate(weights, x):
        return jax.lax.fori_loop(0, 3, lambda _, x: x / layers(product)(weights, x), x)

    text = jax.jit(amptool.autocast(generate, "O2", device=HOPPER)).lower(*arguments(64)).as_text()
    held = re.findall(rf"tensor<{WIDTH}x{WIDTH}x(\w+)>", re.search(r"stablehlo\.while.*", text)[0])
    assert held == ["bf16"] * 6
    assert text.count("optimization_barrier") >= 6


@pytest.mark.parametrize("product", PRODUCTS)
def test_their_gradients_are_right(product):
    loss, args = layers(product), arguments(WIDTH // 2)
    found = jax.jit(jax.grad(amptool.autocast(loss, "O2", device=HOPPER)))(*args)
    assert error(found, jax.jit(jax.grad(loss))(*args)) < 0.02
