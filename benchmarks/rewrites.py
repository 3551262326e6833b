"""Times single layers, forward and backward, with and without their rewrite.

python -m benchmarks.rewrites
python -m benchmarks.rewrites --rewrites conv_transpose --ranks 3
"""

import argparse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

import amptool

from .method import milliseconds


class Case(NamedTuple):
    rewrite: str
    shape: tuple[int, ...]  # Of the input, channels last.
    title: str
    layer: nn.Module


def convolution(rewrite: str, shape: tuple[int, ...], out: int, kernel: int, stride: int) -> Case:
    rank, kind = len(shape) - 2, nn.ConvTranspose if rewrite == "conv_transpose" else nn.Conv
    layer = kind(out, (kernel,) * rank, (stride,) * rank, use_bias=False)
    return Case(rewrite, shape, f"To {out} channels, kernel {kernel}, stride {stride}", layer)


def pooling(shape: tuple[int, ...], window: int, stride: int) -> Case:
    def pool(x: jax.Array) -> jax.Array:
        return nn.max_pool(x, (window, window), (stride, stride), "SAME")

    layer = nn.Sequential([nn.Conv(shape[-1], (1, 1)), pool])
    return Case("max_pool", shape, f"A 1 x 1 convolution, window {window}, stride {stride}", layer)


def mlp(shape: tuple[int, ...]) -> Case:
    layer = nn.Sequential([nn.Dense(4 * shape[-1]), nn.gelu, nn.Dense(shape[-1])])
    return Case("recompute", shape, "GELU between two dense layers", layer)


def group_norm(shape: tuple[int, ...], groups: int) -> Case:
    layer = nn.Sequential([nn.Dense(shape[-1]), nn.GroupNorm(groups), nn.silu, nn.Dense(shape[-1])])
    return Case("norm", shape, f"{groups} groups and SiLU between two dense layers", layer)


CASES = [
    convolution("conv_transpose", (32, 4096, 256), 128, 2, 2),
    convolution("conv_transpose", (32, 4096, 256), 128, 4, 2),
    convolution("conv_transpose", (32, 1024, 256), 128, 16, 8),
    convolution("conv_transpose", (32, 96, 96, 128), 64, 2, 2),
    convolution("conv_transpose", (32, 96, 96, 128), 64, 3, 2),
    convolution("conv_transpose", (32, 96, 96, 128), 64, 4, 2),
    convolution("conv_transpose", (32, 8, 8, 512), 256, 4, 2),
    convolution("conv_transpose", (32, 128, 128, 64), 3, 4, 2),
    convolution("conv_transpose", (2, 24, 24, 24, 64), 32, 2, 2),
    convolution("conv_transpose", (2, 24, 24, 24, 64), 32, 3, 2),
    convolution("conv_transpose", (2, 24, 24, 24, 64), 32, 4, 2),
    convolution("thin_conv", (16, 80000, 1), 512, 10, 5),
    convolution("thin_conv", (128, 224, 224, 3), 64, 7, 2),
    convolution("thin_conv", (128, 224, 224, 3), 768, 16, 16),
    convolution("thin_conv", (64, 224, 224, 3), 64, 3, 1),
    convolution("thin_conv", (4, 96, 96, 96, 4), 32, 3, 1),
    pooling((64, 112, 112, 64), 3, 2),
    pooling((64, 112, 112, 64), 2, 2),
    pooling((32, 20, 20, 512), 13, 1),
    mlp((16, 1024, 768)),
    group_norm((64, 64, 64, 128), 32),
    group_norm((32, 64, 64, 320), 32),
    group_norm((256, 8, 8, 1280), 32),
    group_norm((8, 256, 256, 32), 8),
]


def prepare(case: Case, rewrite: bool) -> Callable[[], Any]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal(case.shape, np.float32)
    variables = jax.tree.map(
        lambda like: 0.05 * rng.standard_normal(like.shape, np.float32),
        jax.eval_shape(case.layer.init, jax.random.key(0), x),
    )
    wrapped = amptool.autocast(case.layer.apply, rewrites=[case.rewrite] if rewrite else False)
    # A thin convolution is a first layer, whose input needs no gradient.
    wanted = (0,) if case.rewrite == "thin_conv" else (0, 1)
    gradient = jax.grad(lambda *args: (wrapped(*args) ** 2).mean(), wanted)
    args = jax.device_put((variables, x))
    step = jax.jit(gradient, compiler_options=amptool.compiler_options()).lower(*args).compile()
    return lambda: step(*args)


def main() -> None:
    names = list(dict.fromkeys(case.rewrite for case in CASES))
    parser = argparse.ArgumentParser(description="Time layers with and without their rewrite.")
    parser.add_argument("--rewrites", nargs="+", choices=names, default=names)
    parser.add_argument("--ranks", nargs="+", type=int, choices=[1, 2, 3], default=[1, 2, 3])
    options = parser.parse_args()
    cases = [
        c for c in CASES if c.rewrite in options.rewrites and len(c.shape) - 2 in options.ranks
    ]
    if jax.default_backend() == "cpu":
        cases = [c._replace(shape=(1, *(-(-n // 2) for n in c.shape[1:]))) for c in cases]
    with ThreadPoolExecutor() as pool:
        steps = [[pool.submit(prepare, case, on) for on in (False, True)] for case in cases]
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, bfloat16\n")
    print("| Rewrite | Input | Layer | As written, ms | Rewritten, ms |\n|---|---|---|--:|--:|")
    for case, pair in zip(cases, steps, strict=True):
        before, after = (step.result() for step in pair)
        actual, expected = (jax.tree.leaves(jax.device_get(step())) for step in (after, before))
        for a, e in zip(actual, expected, strict=True):
            assert np.linalg.norm(a - e) < 0.02 * np.linalg.norm(e), case
        times = (f"{milliseconds(step, jax.block_until_ready):.2f}" for step in (before, after))
        cells = [f"`{case.rewrite}`", " x ".join(map(str, case.shape)), case.title, *times]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
