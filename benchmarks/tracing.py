"""The time to trace and lower `grad(autocast(f))`: against a hand cast, and as programs grow.

python -m benchmarks.tracing
"""

import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import amptool

from .method import WORKLOADS
from .models import MODELS, loss_of


class MLP(nn.Module):
    """The worst case: every third op has a custom derivative."""

    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(200):
            x = nn.relu(nn.Dense(8, dtype=self.dtype)(x))
        return x


def seconds(loss: Callable[..., Any], args: Any, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        jax.clear_caches()
        start = time.process_time()
        jax.jit(jax.grad(loss, has_aux=True)).lower(*args)
        times.append(time.process_time() - start)
    return min(times)


def against_hand_cast(title: str, model: Any, x: Any, labels: Any) -> None:
    rest = jax.eval_shape(model().init, jax.random.key(0), x)
    args = rest.pop("params"), rest, x, labels
    by_hand = seconds(loss_of(model(jnp.bfloat16)), args, 3)
    casts = (amptool.autocast(loss_of(model()), level, device="gpu") for level in ("OD", "O2"))
    ratios = (f"{seconds(loss, args, 3) / by_hand:.2f}x" for loss in casts)
    print(f"| {title} | {by_hand:.2f} | {' | '.join(ratios)} |", flush=True)


def growth(equations: int) -> None:
    def chain(w: jax.Array, x: jax.Array) -> Any:
        for _ in range(equations // 4):
            x = 0.5 * jnp.tanh(x @ w) + x
        return x.sum(), None

    taken = seconds(amptool.autocast(chain, "O2"), [jnp.eye(8)] * 2, 1)
    print(f"| {equations:,} | {taken:.1f} | {1e6 * taken / equations:.0f} |", flush=True)


def main() -> None:
    print(f"jax {jax.__version__}\n\n| Model | Hand-cast, s | OD | O2 |\n|---|--:|--:|--:|")
    for name, workload in WORKLOADS.items():
        against_hand_cast(workload.title, MODELS[name], *workload.batch(1))
    against_hand_cast("MLP, 200 layers", MLP, jnp.ones((2, 8)), jnp.ones(2, int))
    print("\n| Equations | Time, s | Per equation, µs |\n|--:|--:|--:|")
    for equations in (1_000, 10_000, 100_000):
        growth(equations)


if __name__ == "__main__":
    main()
