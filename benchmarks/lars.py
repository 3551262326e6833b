"""Device time of a LARS step against optax.lars, on the parameters of ResNet-50 and GPT-2.

    python benchmarks/lars.py

A jitted step by itself is bound by the host, so each variant runs as a loop inside one program,
and the time of one call is taken from that of four, which cancels the dispatch. Our variants
are checked against float64 NumPy before they are timed. All ratios come from the same run.
"""

import argparse
import concurrent.futures
import functools
import statistics
import time

import jax
import numpy as np
import optax

from amptool.optim import lars_momentum, with_loss_scale

RATE, MOMENTUM, COEFF, DECAY, SCALE = 0.1, 0.9, 1e-3, 5e-4, 1024.0
STEPS = 40  # in one program
# The norms read p and g. The update reads p, g and v, and writes p and v.
BYTES_PER_ELEMENT = 7 * 4


def resnet50():
    shapes, inputs = [(7, 7, 3, 64), (64,), (64,)], 64
    for width, blocks in zip((64, 128, 256, 512), (3, 4, 6, 3), strict=True):
        for block in range(blocks):
            kernels = [(1, 1, inputs, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            kernels += [(1, 1, inputs, 4 * width)] * (block == 0)
            for kernel in kernels:
                shapes += [kernel, kernel[-1:], kernel[-1:]]
            inputs = 4 * width
    return [*shapes, (2048, 1000), (1000,)]


def gpt2(d=768):
    norm = [(d,), (d,)]
    attention = [(d, 3 * d), (3 * d,), (d, d), (d,)]
    mlp = [(d, 4 * d), (4 * d,), (4 * d, d), (d,)]
    return [(50257, d), (1024, d), *(norm + attention + norm + mlp) * 12, *norm]


TREES = {"ResNet-50": resnet50(), "GPT-2": gpt2()}


def through_updates(tx):
    def step(grads, state, params):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def variants():
    """Name -> (init, step, the loss scale that the gradients are taken to carry)."""
    theirs = optax.lars(RATE, DECAY, trust_coefficient=COEFF, momentum=MOMENTUM)
    lars = functools.partial(lars_momentum, RATE, MOMENTUM, lars_coeff=COEFF, weight_decay=DECAY)
    ours, xla = lars(), lars(implementation="xla")
    scaled = with_loss_scale(ours, init_scale=SCALE)
    return {
        "optax.lars": (theirs.init, through_updates(theirs), None),
        "step": (ours.init, ours.step, 1.0),
        "update + apply_updates": (ours.init, through_updates(ours), 1.0),
        "with_loss_scale step": (scaled.init, scaled.step, SCALE),
        "step, XLA version": (xla.init, xla.step, 1.0),
    }


def lower_loop(step, grads, state, params):
    """`(grads, (params, state)) -> (params, state)`, with the last argument donated."""

    def loop(grads, carry):
        def body(_, carry):
            # The barrier keeps XLA from taking the gradients' norms out of the loop.
            fresh, (params, state) = jax.lax.optimization_barrier((grads, carry))
            return step(fresh, state, params)

        return jax.lax.fori_loop(0, STEPS, body, carry)

    return jax.jit(loop, donate_argnums=1).lower(grads, (params, state))


def seconds_per_step(run, carry):
    """The median over bursts of `carry = run(carry)`, which takes `STEPS` steps."""

    def burst(calls):
        nonlocal carry
        start = time.perf_counter()
        for _ in range(calls):
            carry = run(carry)
        jax.block_until_ready(carry)
        return time.perf_counter() - start

    burst(1)
    return statistics.median((burst(4) - burst(1)) / (3 * STEPS) for _ in range(7))


def copy_bandwidth():
    """Bytes read and written per second by an elementwise pass over 1 GiB."""

    def body(_, x):
        return -jax.lax.optimization_barrier(x)

    run = jax.jit(lambda x: jax.lax.fori_loop(0, STEPS, body, x), donate_argnums=0)
    x = jax.random.normal(jax.random.key(0), (2**28,))
    return 2 * x.nbytes / seconds_per_step(run, x)


def numpy_lars(p, g, scale):
    """How far `STEPS` steps with one gradient move `p`, in float64."""
    p, g = p.astype(np.float64).ravel(), g.astype(np.float64).ravel() / scale
    # Everything stays in the plane of p and g, so two coefficients stand for each tensor.
    gram = np.array([[p @ p, p @ g], [p @ g, g @ g]])
    x, v, unit_g = np.array([1.0, 0.0]), np.zeros(2), np.array([0.0, 1.0])
    for _ in range(STEPS):
        p_norm, g_norm = np.sqrt(x @ gram @ x), np.sqrt(gram[1, 1])
        v = MOMENTUM * v + RATE * COEFF * p_norm / (g_norm + DECAY * p_norm) * (unit_g + DECAY * x)
        x = x - v
    return (x[0] - 1) * p + x[1] * g


def check(results, params, grads, scale):
    for result, p, g in zip(jax.device_get(results), params, grads, strict=True):
        expected = numpy_lars(p, g, scale)
        error = np.linalg.norm((result - p).ravel() - expected) / np.linalg.norm(expected)
        if not error < 1e-4:
            raise AssertionError(f"a leaf of shape {p.shape} moved wrongly, by a share of {error}")


def report(tree, times, bandwidth):
    elements = sum(np.prod(shape) for shape in TREES[tree])
    floor = elements * BYTES_PER_ELEMENT / bandwidth
    print(f"\n{tree}: {len(TREES[tree])} leaves, {elements:,} elements, floor {floor * 1e6:.0f} us")
    print(f"{'':24}{'us':>8}{'speed-up':>10}{'of floor':>10}{'over step':>11}")
    for name, seconds in times.items():
        speed_up, over = times["optax.lars"] / seconds, seconds / times["step"] - 1
        print(f"{name:24}{seconds * 1e6:8.0f}{speed_up:9.2f}x{floor / seconds:10.0%}{over:+11.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tree", choices=TREES, action="append", help="default: all")
    trees = parser.parse_args().tree or list(TREES)
    if jax.default_backend() != "gpu":
        parser.error("this benchmark needs a GPU")

    rng, data, programs = np.random.default_rng(0), {}, {}
    with concurrent.futures.ThreadPoolExecutor() as compiler:
        for tree in trees:
            data[tree] = params, grads = [
                [rng.standard_normal(shape, np.float32) for shape in TREES[tree]] for _ in range(2)
            ]
            for name, (init, step, _) in variants().items():
                lowered = lower_loop(step, grads, jax.eval_shape(init, params), params)
                programs[tree, name] = compiler.submit(lowered.compile)

    bandwidth = copy_bandwidth()
    card = jax.devices()[0].device_kind
    print(f"{card}, jax {jax.__version__}, optax {optax.__version__}, {bandwidth / 1e12:.2f} TB/s")
    for tree, (params, grads) in data.items():
        times, device_grads = {}, jax.device_put(grads)
        for name, (init, _, scale) in variants().items():
            run = functools.partial(programs[tree, name].result(), device_grads)
            device_params = jax.device_put(params)
            carry = run((device_params, init(device_params)))
            if scale:
                check(carry[0], params, grads, scale)
            times[name] = seconds_per_step(run, carry)
        report(tree, times, bandwidth)


if __name__ == "__main__":
    main()
