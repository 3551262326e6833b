"""A pipeline's peak memory as micro-batches grow in number, and the host's time for each job.

    python -m benchmarks.pipeline

It runs on four virtual CPU devices, which share the machine's cores, so it says nothing of the
speed of several accelerators. Memory is the highest rise in the resident size over one
step, read from Linux every millisecond, in a fresh process for each figure.
"""

import argparse
import concurrent.futures
import ctypes
import multiprocessing
import pathlib
import re
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import amptool

MODES = ("FThenB", "1F1B", "Eager1F1B", "ZBH1", "VPP")
DEVICES, LAYERS = 4, 8
M_MMAP_THRESHOLD = -3  # From glibc's malloc.h.


def use_virtual_devices():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)


def stage(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return x


def loss_fn(y, targets):
    return jnp.mean((y - targets) ** 2)


def problem(mode, count, rows, width):
    """A pipeline of the same layers in every mode, its parameters, and a batch."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(LAYERS, width, width)).astype("float32") / width**0.5
    parts = 2 * DEVICES if mode == "VPP" else DEVICES
    params = [
        jax.device_put(list(part), jax.devices()[i % DEVICES])
        for i, part in enumerate(np.split(weights, parts))
    ]
    x = rng.standard_normal((count * rows, width), "float32")
    return amptool.Pipeline([stage] * parts, loss_fn, count, mode=mode), params, x


def resident_mib(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) / 1024


def peak_memory(mode, count):
    use_virtual_devices()
    # Freed arrays then go straight back to the system, so that the resident size follows them.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 * 1024)
    pipeline, params, x = problem(mode, count, rows=1024, width=128)

    def step():
        jax.block_until_ready(pipeline.value_and_grad(params, x, x))

    step()
    before = peak = resident_mib("VmRSS")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(step)
        while not running.done():
            peak = max(peak, resident_mib("VmRSS"))
            time.sleep(0.001)
        running.result()
    return peak - before


def in_fresh_process(fn, *args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(fn, args)


def median_seconds(fn, repeats):
    def once():
        start = time.perf_counter()
        jax.block_until_ready(fn())
        return time.perf_counter() - start

    once()
    return statistics.median(once() for _ in range(repeats))


def time_per_job(mode, repeats):
    """With arrays so small that the arithmetic takes no time."""
    pipeline, params, x = problem(mode, 64, rows=2, width=8)
    seconds = median_seconds(lambda: pipeline.value_and_grad(params, x, x), repeats)
    return seconds / len(pipeline.schedule.spans)


def time_per_optimizer_step(repeats):
    pipeline, params, _ = problem("1F1B", 8, rows=2, width=8)
    tx = optax.chain(optax.clip_by_global_norm(1.0), amptool.lars_momentum(0.1))
    tx = amptool.with_loss_scale(tx)
    state = pipeline.init(tx, params)
    return median_seconds(lambda: pipeline.step(tx, params, state, params), repeats)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--counts", type=int, nargs="+", default=[8, 64], help="micro-batches")
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    use_virtual_devices()

    print(f"jax {jax.__version__}, {DEVICES} virtual CPU devices, {LAYERS} layers\n")
    columns = ["Mode", *(f"Memory, M = {m}" for m in args.counts), "Time per job"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for mode in MODES:
        cells = [f"{in_fresh_process(peak_memory, mode, m):.0f} MiB" for m in args.counts]
        cells.append(f"{1e6 * time_per_job(mode, args.repeats):.0f} µs")
        print(f"| {mode} | {' | '.join(cells)} |", flush=True)
    milliseconds = 1e3 * time_per_optimizer_step(args.repeats)
    print(f"\nPipeline.step with loss scaling, clipping and LARS: {milliseconds:.1f} ms")


if __name__ == "__main__":
    main()
