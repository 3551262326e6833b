"""Norms and activations as libraries spell them, each between two matmuls."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


def rms(x, scale):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale


def linen(module, p, x):
    params = {"scale": p["scale"], "bias": p["bias"]}
    return module.apply({"params": params}, x)


def layer_norm(p, x, h):
    stream = x + (h + p["offset"])
    return linen(nn.LayerNorm(), p, stream), stream


def rms_norm(p, x, h):
    stream = x + h
    return nn.RMSNorm().apply({"params": {"scale": p["scale"]}}, stream), stream


def post_norm(p, x, h):
    return linen(nn.LayerNorm(use_fast_variance=False), p, x + h), ()


def by_variance(p, x, h):
    y = (h - h.mean(-1, keepdims=True)) / jnp.sqrt(h.var(-1, keepdims=True) + 1e-5)
    return y * p["scale"] + p["bias"], ()


def standardize(p, x, h):
    return jax.nn.standardize(x + h) * (1 + p["scale"]), ()


def equinox(p, x, h):
    module = eqx.nn.LayerNorm(h.shape[-1])
    module = eqx.tree_at(lambda m: (m.weight, m.bias), module, (p["scale"], p["bias"]))
    return jax.vmap(jax.vmap(module))(x + h), x + h


def dropout(p, x, h):
    stream = x + jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, h.shape), h / 0.9, 0)
    return rms(stream, p["scale"]), stream


def sandwich(p, x, h):
    stream = x + rms(h, p["offset"] + 1)
    return rms(stream, p["scale"]), stream


def learned_scalars(p, x, h):
    epsilon = jnp.exp(p["number"]) / 10
    return h * jax.lax.rsqrt(jnp.mean(h**2, -1, keepdims=True) + epsilon) * p["number"], ()


def by_powers(p, x, h):
    return h * (jnp.mean(h**2.0, -1, keepdims=True) + 1e-6) ** -0.5 * p["scale"], ()


def by_half_power(p, x, h):
    return (h - h.mean(-1, keepdims=True)) / (h.var(-1, keepdims=True) + 1e-5) ** 0.5, ()


def _batch_norm(p, h, **options):
    stats = {"mean": p["offset"], "var": p["scale"]}
    variables = {"params": {"scale": p["scale"], "bias": p["bias"]}, "batch_stats": stats}
    module = nn.BatchNorm(use_running_average=False, momentum=0.5, **options)
    return module.apply(variables, h, mutable="batch_stats")


def batch_norm(p, x, h):
    y, stats = _batch_norm(p, h)
    return nn.relu(y), stats


def batch_norm_with_shortcut(p, x, h):
    y, stats = _batch_norm(p, h, use_fast_variance=False)
    return nn.relu(x + y), stats


def folded_batch_norm(p, x, h):
    """As Keras has it."""
    factor = jax.lax.rsqrt(h.var((0, 1), keepdims=True) + 1e-3) * p["scale"]
    return h * factor + (p["bias"] - h.mean((0, 1), keepdims=True) * factor), ()


def batch_norm_with_swish(p, x, h):
    y, stats = _batch_norm(p, h)
    return y * jax.nn.sigmoid(y), stats


def group_norm(p, x, h):
    return nn.relu(linen(nn.GroupNorm(8), p, h)), ()


def instance_norm(p, x, h):
    return nn.silu(linen(nn.InstanceNorm(), p, h + x)), ()


def groups_of_one(p, x, h):
    return linen(nn.GroupNorm(None, 1), p, h), ()


def conditioned_group_norm(p, x, h):
    """As a diffusion model has it: each example has a shift before it, and a factor after it."""
    shift, factor = x[:, :1], x[:, 1:2]
    return nn.silu(linen(nn.GroupNorm(4), p, h + shift) * (1 + factor)), ()


def applied_by_group(p, x, h):
    """As Keras has it, but with a factor for each group too."""
    y = h.reshape(len(h), 1, -1, 4, h.shape[-1] // 4)
    mean, variance = y.mean((1, 2, 4), keepdims=True), y.var((1, 2, 4), keepdims=True)
    factor = jax.lax.rsqrt(variance + 1e-3) * p["scale"].reshape(1, 1, 1, 4, -1)
    y = (y - mean) * factor * p["offset"][:4].reshape(1, 1, 1, 4, 1)
    return y.reshape(h.shape), ()


def layer_norm_with_gelu(p, x, h):
    return jax.nn.gelu(linen(nn.LayerNorm(), p, h)), ()


def gelu(p, x, h):
    return jax.nn.gelu(h + p["bias"]), ()


def exact_gelu(p, x, h):
    return jax.nn.gelu(h + p["bias"], approximate=False), ()


def swiglu(p, x, h):
    return jax.nn.silu(h) * x, ()


def swish(p, x, h):
    return h * jax.nn.sigmoid(p["number"] * h), ()


NORMS = [
    *(layer_norm, rms_norm, post_norm, by_variance, standardize, equinox, dropout, sandwich),
    *(learned_scalars, batch_norm, batch_norm_with_shortcut, folded_batch_norm),
    *(batch_norm_with_swish, layer_norm_with_gelu, by_powers, by_half_power),
    *(group_norm, instance_norm, groups_of_one, conditioned_group_norm, applied_by_group),
]
ACTIVATIONS = [gelu, exact_gelu, swiglu, swish]


def model(case, readers=1):
    """A function that gives the case's result through matmuls, and whatever else it returns."""

    def run(p, x):
        y, others = case(p, x, x @ p["in"])
        return [y @ w for w in p["out"][:readers]], others

    return run


def arguments(shape=(2, 9, 64)):
    rng, width = np.random.default_rng(0), shape[-1]

    def normal(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    p = {name: normal(width) / 2 for name in ("bias", "offset")}
    p |= {"scale": 1 + normal(width) / 4, "number": np.float32(0.7)}
    p |= {"in": normal(width, width) * width**-0.5}
    return p | {"out": [normal(width, 16) * width**-0.5 for _ in range(3)]}, normal(*shape) + 0.3


def with_gradients(fn):
    def run(*args):
        y, pullback = jax.vjp(fn, *args)
        waves = jax.tree.map(
            lambda y: jnp.sin(y * 0 + jnp.arange(y.size).reshape(y.shape)) + 0.2, y
        )
        return y, pullback(waves)

    return jax.jit(run)


def two(tree):
    return jax.tree.map(lambda x: jnp.stack([x, x / 2]), tree)


TRANSFORMS = {
    "grad of vmap": lambda f, p, x: with_gradients(jax.vmap(f, (None, 0)))(p, two(x)),
    "vmap of grad": lambda f, p, x: jax.vmap(with_gradients(f), (None, 0))(p, two(x)),
    "an ensemble": lambda f, p, x: jax.vmap(with_gradients(f), (0, None))(two(p), x),
    "jvp": lambda f, *args: jax.jvp(f, args, args),
    "checkpoint": lambda f, *args: with_gradients(jax.checkpoint(f))(*args),
}


def errors(found, expected):
    """The relative distance of each array from the expected one."""
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    pairs = [(np.float64(a), np.float64(b)) for a, b in pairs]
    return [np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-30) for a, b in pairs]
