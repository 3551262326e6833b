"""Trains a digit classifier in four pipeline stages, with float16, loss scaling and LARS.

    python -m examples.pipeline

It uses the machine's accelerators, or four virtual devices on a CPU. The data is scikit-learn's
copy of the UCI handwritten digits.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import amptool

WIDTHS = (64, 256, 128, 64, 10)
BATCH, MICRO_BATCHES, HELD_OUT = 256, 8, 256


def linear(params, x):
    return x @ params["kernel"] + params["bias"]


def hidden(params, x, key=None):
    x = jax.nn.gelu(linear(params, x))
    return x if key is None else x * jax.random.bernoulli(key, 0.9, x.shape) / 0.9


def loss_fn(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def init_params(rng):
    return [
        {"kernel": jnp.asarray(rng.normal(size=(m, n)) * (2 / m) ** 0.5), "bias": jnp.zeros(n)}
        for m, n in itertools.pairwise(WIDTHS)
    ]


def train(mode, steps):
    """Returns the accuracy on digits that were held out."""
    rng = np.random.default_rng(0)
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    test, training = np.split(rng.permutation(len(images)), [HELD_OUT])

    stages = [amptool.autocast(f, dtype="float16") for f in (hidden, hidden, hidden, linear)]
    pipeline = amptool.Pipeline(stages, loss_fn, MICRO_BATCHES, mode=mode)
    print(pipeline.schedule, end="\n\n")

    rate = optax.cosine_decay_schedule(1.0, steps)
    lars = amptool.lars_momentum(rate, lars_coeff=0.02)
    tx = amptool.with_loss_scale(optax.chain(optax.clip_by_global_norm(1.0), lars))
    params = init_params(rng)
    opt_state = pipeline.init(tx, params)

    for step, key in enumerate(jax.random.split(jax.random.key(0), steps), start=1):
        batch = rng.choice(training, BATCH, replace=False)
        scaler = amptool.loss_scale_state(opt_state)
        loss, grads = pipeline.value_and_grad(
            params, images[batch], labels[batch], loss_scale=scaler.scale, key=key
        )
        params, opt_state = pipeline.step(tx, grads, opt_state, params)
        if step == 1 or step % 20 == 0:
            print(f"step {step:3}  loss {loss:.4f}  scale {scaler.scale:.0f}")

    print("stages are on", *(stage["kernel"].device for stage in params))
    return float(np.mean(pipeline(params, images[test]).argmax(-1) == labels[test]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mode", default="1F1B", help="FThenB, 1F1B, Eager1F1B, ZBH1 or VPP")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    print(f"held-out accuracy {train(args.mode, args.steps):.1%}")


if __name__ == "__main__":
    main()
