"""The benchmark's models in plain Flax, with no knowledge of amptool.

`dtype` is how each is cast by hand.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax


class Bottleneck(nn.Module):
    width: int
    stride: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv = functools.partial(nn.Conv, use_bias=False, dtype=self.dtype)
        norm = functools.partial(nn.BatchNorm, use_running_average=False, dtype=self.dtype)
        y = nn.relu(norm()(conv(self.width, (1, 1))(x)))
        y = nn.relu(norm()(conv(self.width, (3, 3), self.stride)(y)))
        y = norm(name="last_norm")(conv(4 * self.width, (1, 1))(y))
        if x.shape != y.shape:
            x = norm()(conv(4 * self.width, (1, 1), self.stride)(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    dtype: Any = jnp.float32
    stages: tuple[int, ...] = (3, 4, 6, 3)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Conv(64, (7, 7), 2, use_bias=False, dtype=self.dtype)(x)
        x = nn.relu(nn.BatchNorm(use_running_average=False, dtype=self.dtype)(x))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for i, blocks in enumerate(self.stages):
            for j in range(blocks):
                x = Bottleneck(64 << i, 2 if i and not j else 1, self.dtype)(x)
        return nn.Dense(1000, dtype=self.dtype)(x.mean((1, 2)))


class GPT(nn.Module):
    dtype: Any = jnp.float32
    layers: int = 12
    width: int = 768
    vocab: int = 50304

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        norm = functools.partial(nn.LayerNorm, dtype=self.dtype)
        b, t = tokens.shape
        x = nn.Embed(self.vocab, self.width, dtype=self.dtype)(tokens)
        x = x + nn.Embed(t, self.width, dtype=self.dtype)(jnp.arange(t))
        for _ in range(self.layers):
            qkv = dense(3 * self.width)(norm()(x)).reshape(b, t, -1, 64)
            q, k, v = jnp.split(qkv, 3, axis=2)
            y = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x = x + dense(self.width)(y.reshape(b, t, -1))
            x = x + dense(self.width)(nn.gelu(dense(4 * self.width)(norm()(x))))
        return dense(self.vocab, use_bias=False)(norm()(x))


class UNet3D(nn.Module):
    dtype: Any = jnp.float32
    widths: tuple[int, ...] = (32, 64, 128)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def block(x: jax.Array, width: int) -> jax.Array:
            for _ in range(2):
                x = nn.Conv(width, (3, 3, 3), use_bias=False, dtype=self.dtype)(x)
                x = nn.relu(nn.GroupNorm(8, dtype=self.dtype)(x))
            return x

        skips = []
        for width in self.widths[:-1]:
            skips.append(block(x, width))
            x = nn.Conv(width, (2, 2, 2), 2, dtype=self.dtype)(skips[-1])
        x = block(x, self.widths[-1])
        for width in reversed(self.widths[:-1]):
            x = nn.ConvTranspose(width, (2, 2, 2), (2, 2, 2), dtype=self.dtype)(x)
            x = block(jnp.concatenate([x, skips.pop()], -1), width)
        return nn.Conv(8, (1, 1, 1), dtype=self.dtype)(x)


class ViT(nn.Module):
    dtype: Any = jnp.float32
    layers: int = 12
    width: int = 768

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        norm = functools.partial(nn.LayerNorm, dtype=self.dtype)
        small = nn.initializers.normal(0.02)
        x = nn.Conv(self.width, (16, 16), 16, "VALID", dtype=self.dtype)(images)
        x = x.reshape(len(x), -1, self.width)
        token = self.param("token", small, (1, 1, self.width)).astype(self.dtype)
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        x = x + self.param("positions", small, x.shape[1:]).astype(self.dtype)
        for _ in range(self.layers):
            x = x + nn.MultiHeadDotProductAttention(self.width // 64, dtype=self.dtype)(norm()(x))
            x = x + dense(self.width)(nn.gelu(dense(4 * self.width)(norm()(x))))
        return dense(1000)(norm()(x)[:, 0])


def rotate(x: jax.Array) -> jax.Array:
    """Rotary position embedding of `[batch, time, heads, size]`."""
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), 10_000.0 ** (-jnp.arange(half) / half))[:, None]
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


class Llama(nn.Module):
    dtype: Any = jnp.float32
    layers: int = 12
    width: int = 1024
    hidden: int = 2816
    vocab: int = 32000

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        dense = functools.partial(nn.Dense, use_bias=False, dtype=self.dtype)
        norm = functools.partial(nn.RMSNorm, dtype=self.dtype)
        b, t = tokens.shape
        x = nn.Embed(self.vocab, self.width, dtype=self.dtype)(tokens)
        for _ in range(self.layers):
            h = norm()(x)
            q, k, v = (dense(self.width // n)(h).reshape(b, t, -1, 64) for n in (1, 4, 4))
            y = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
            x = x + dense(self.width)(y.reshape(b, t, -1))
            h = norm()(x)
            x = x + dense(self.width)(nn.silu(dense(self.hidden)(h)) * dense(self.hidden)(h))
        return dense(self.vocab)(norm()(x))


MODELS: dict[str, Any] = {"resnet": ResNet, "gpt": GPT, "unet": UNet3D, "vit": ViT, "llama": Llama}


def loss_of(model: nn.Module) -> Callable[..., Any]:
    """`(params, other variables, x, labels) -> loss, the other variables`."""

    def loss(params: Any, rest: Any, x: jax.Array, labels: jax.Array) -> Any:
        logits, rest = model.apply({"params": params, **rest}, x, mutable=list(rest))
        logits = logits.astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), rest

    return loss
