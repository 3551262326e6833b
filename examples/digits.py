"""Trains a float32 convolutional network on handwritten digits, with autocast and LARS.

    python -m examples.digits --level OD --dtype bfloat16

The data is scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak).
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import rich
from flax import nnx
from rich.progress import track
from rich.table import Table
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import amptool

BATCH = 64
Data = tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]


class Net(nnx.Module):
    """Plain float32 Flax: it knows nothing of mixed precision."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv1 = nnx.Conv(1, 24, (3, 3), use_bias=False, rngs=rngs)
        self.norm1 = nnx.BatchNorm(24, momentum=0.9, rngs=rngs)
        self.conv2 = nnx.Conv(24, 48, (3, 3), use_bias=False, rngs=rngs)
        self.norm2 = nnx.BatchNorm(48, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.head = nnx.Linear(4 * 4 * 48, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.norm1(self.conv1(x)))
        x = nnx.relu(self.norm2(self.conv2(x)))
        x = nnx.max_pool(x, (2, 2), (2, 2))
        return self.head(self.dropout(x.reshape(len(x), -1)))


def loss_fn(model: Net, images: jax.Array, labels: jax.Array) -> jax.Array:
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 10), 0.1)
    return jnp.mean(optax.softmax_cross_entropy(model(images), targets))


def load() -> tuple[Data, Data]:
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32).reshape(-1, 8, 8, 1)
    parts = train_test_split(images, labels, test_size=0.2, random_state=0, stratify=labels)
    return (parts[0], parts[2]), (parts[1], parts[3])


def train(
    cast: Callable[[Any], Any], data: Data, *, name: str, scaled: bool, epochs: int, seed: int
) -> Net:
    images, labels = data
    steps = len(images) // BATCH
    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.1, steps, steps * epochs)
    lars = amptool.lars_momentum(schedule, lars_coeff=0.2, exclude=["bias", "scale"])
    tx: Any = optax.chain(optax.clip_by_global_norm(1.0), lars)
    model = Net(nnx.Rngs(seed))
    optimizer = nnx.Optimizer(model, amptool.with_loss_scale(tx) if scaled else tx, wrt=nnx.Param)
    cast_loss = cast(loss_fn)

    @nnx.jit
    def step(model: Net, optimizer: Any, images: jax.Array, labels: jax.Array) -> None:
        def objective(model: Net) -> Any:
            loss = cast_loss(model, images, labels)
            return amptool.scale_loss(loss, optimizer) if scaled else loss

        optimizer.update(model, nnx.grad(objective)(model))

    rng = np.random.default_rng(seed)
    for _ in track(range(epochs), description=f"{name:12}"):
        for batch in rng.permutation(len(images))[: steps * BATCH].reshape(steps, BATCH):
            step(model, optimizer, images[batch], labels[batch])
    return model


def accuracy(cast: Callable[[Any], Any], model: Net, data: Data) -> float:
    model.eval()
    logits = nnx.jit(cast(Net.__call__))(model, data[0])
    return float(np.mean(np.argmax(logits, -1) == data[1]))


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description="Train on digits in mixed precision and float32.")
    parser.add_argument("--level", default="OD", type=str.upper, choices=["O0", "OD", "O1", "O2"])
    parser.add_argument(
        "--dtype", default="bfloat16", type=str.lower, choices=["bfloat16", "float16"]
    )
    parser.add_argument("--device", help="the device to plan for (default: the one in use)")
    parser.add_argument("--epochs", default=15, type=int)
    parser.add_argument("--seed", default=0, type=int)
    options = parser.parse_args(argv)
    if options.epochs < 2:
        parser.error(f"--epochs must be at least 2, as the first warms up; got {options.epochs}")
    try:
        mixed = amptool.autocast(level=options.level, dtype=options.dtype, device=options.device)
    except ValueError as error:
        parser.error(str(error))

    training, held_out = load()
    batch = training[0][:BATCH], training[1][:BATCH]
    rich.print(amptool.collect_operator_stats(mixed(loss_fn))(Net(nnx.Rngs(0)), *batch))

    runs: list[tuple[str, Callable[[Any], Any], bool]] = [
        ("float32", lambda fn: fn, False),
        (f"{options.level} {options.dtype}", mixed, options.dtype == "float16"),
    ]
    results = {}
    for name, cast, scaled in runs:
        model = train(
            cast, training, name=name, scaled=scaled, epochs=options.epochs, seed=options.seed
        )
        results[name] = accuracy(cast, model, held_out)

    table = Table("run", "held-out accuracy", caption=jax.devices()[0].device_kind)
    for name, share in results.items():
        table.add_row(name, f"{share:.1%}")
    rich.print(table)
    return results


if __name__ == "__main__":
    main()
