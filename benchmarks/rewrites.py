"""Times transposed convolutions, forward and backward, with and without their rewrite.

python -m benchmarks.rewrites
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import lax

import amptool

from .method import milliseconds

# The input's shape, then the output channels, kernel size and stride.
CASES = [
    ((32, 4096, 256), 128, 2, 2),
    ((32, 4096, 256), 128, 4, 2),
    ((32, 1024, 256), 128, 16, 8),
    ((32, 96, 96, 128), 64, 2, 2),
    ((32, 96, 96, 128), 64, 3, 2),
    ((32, 96, 96, 128), 64, 4, 2),
    ((32, 8, 8, 512), 256, 4, 2),
    ((32, 128, 128, 64), 3, 4, 2),
    ((2, 24, 24, 24, 64), 32, 2, 2),
    ((2, 24, 24, 24, 64), 32, 3, 2),
    ((2, 24, 24, 24, 64), 32, 4, 2),
]


def prepare(shape: tuple[int, ...], channels: int, kernel: int, stride: int, rewrite: bool) -> Any:
    rank, rng = len(shape) - 2, np.random.default_rng(0)

    def upsample(x: jax.Array, w: jax.Array) -> jax.Array:
        return lax.conv_transpose(x, w, (stride,) * rank, "SAME")

    wrapped = amptool.autocast(upsample, rewrites=["conv_transpose"] if rewrite else False)
    shapes = shape, (*[kernel] * rank, shape[-1], channels)
    args = jax.device_put([rng.standard_normal(s, np.float32) for s in shapes])
    gradient = jax.grad(lambda *args: (wrapped(*args) ** 2).mean(), (0, 1))
    step = jax.jit(gradient, compiler_options=amptool.compiler_options()).lower(*args).compile()
    return lambda: step(*args)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time transposed convolutions.")
    parser.add_argument("--ranks", nargs="+", type=int, choices=[1, 2, 3], default=[1, 2, 3])
    ranks = parser.parse_args().ranks
    cases = [case for case in CASES if len(case[0]) - 2 in ranks]
    if jax.default_backend() == "cpu":
        cases = [((1, *(n // 2 for n in shape[1:])), *rest) for shape, *rest in cases]
    with ThreadPoolExecutor() as pool:
        steps = [[pool.submit(prepare, *case, on) for on in (False, True)] for case in cases]
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, bfloat16\n")
    print("| Input | Channels | Kernel | Stride | As written, ms | Rewritten, ms |")
    print("|---|--:|--:|--:|--:|--:|")
    for (shape, *rest), pair in zip(cases, steps, strict=True):
        before, after = (step.result() for step in pair)
        for a, e in zip(jax.device_get(after()), jax.device_get(before()), strict=True):
            assert np.linalg.norm(a - e) < 0.02 * np.linalg.norm(e)
        times = (f"{milliseconds(step, jax.block_until_ready):.2f}" for step in (before, after))
        print(
            "|", " | ".join([" x ".join(map(str, shape)), *map(str, rest), *times]), "|", flush=True
        )


if __name__ == "__main__":
    main()
