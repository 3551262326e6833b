"""Fine-tunes a pretrained GPT-2 on a text file, in float16 with loss scaling and AdamW.

python -m examples.finetune book.txt --save tuned
python -m examples.finetune book.txt --compare --steps 0
"""

import argparse
import functools
import itertools
import math
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
import rich
import safetensors
from rich.progress import track
from rich.table import Table

import amptool

from .gpt2 import Checkpoint

Loss = Callable[[Any, Any], jax.Array]
Windows = np.ndarray[Any, Any]
MOST_HELD_OUT = 16  # Windows.


def read_windows(path: pathlib.Path, tokenizer: Any, length: int) -> Windows:
    """The file's tokens, in rows of `length` inputs and the token that follows them."""
    pieces = [np.zeros(0, np.int32)]
    try:
        with path.open(encoding="utf-8-sig") as file:
            # The tokenizer needs far more memory than its text, so it gets a megabyte at a time.
            while text := file.read(2**20):
                pieces.append(np.array(tokenizer.encode(text).ids, np.int32))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    tokens = np.concatenate(pieces)
    if len(tokens) <= 2 * length:
        raise ValueError(
            f"{path} has {len(tokens)} tokens, and --length {length} needs {2 * length + 1}: a"
            " window to train on and one to hold out. Give more text, or a shorter --length."
        )
    return np.lib.stride_tricks.sliding_window_view(tokens, length + 1)[::length]


def evaluate(loss_fn: Loss, params: Any, windows: Windows) -> float:
    compiled = jax.jit(loss_fn)
    return float(np.mean([compiled(params, window[None]) for window in windows]))


def compare(loss_fn: Loss, params: Any, windows: Windows) -> dict[tuple[str, str], float]:
    """Prints the loss at each level and dtype, and returns its distance from float32's."""
    with jax.default_matmul_precision("highest"):
        exact = evaluate(loss_fn, params, windows)
    table = Table("dtype", "level", "loss", "off by", "matmul FLOPs in 16 bits")
    table.add_row("float32", "", f"{exact:.4f}")
    distances = {}
    for dtype, level in itertools.product(("float16", "bfloat16"), ("OD", "O1", "O2")):
        wrapped = amptool.autocast(loss_fn, level, dtype)
        loss = evaluate(wrapped, params, windows)
        share = wrapped.explain(params, windows[:1]).low_precision_flops
        table.add_row(dtype, level, f"{loss:.4f}", f"{loss - exact:+.4f}", f"{share:.0%}")
        distances[dtype, level] = abs(loss - exact)
    rich.print(table)
    return distances


def train(loss_fn: Loss, params: Any, windows: Windows, options: argparse.Namespace) -> Any:
    schedule = optax.cosine_decay_schedule(options.learning_rate, options.steps)
    adamw = optax.adamw(schedule, mask=jax.tree.map(lambda p: p.ndim > 1, params))
    tx = amptool.with_loss_scale(optax.chain(optax.clip_by_global_norm(1.0), adamw))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, opt_state: Any, tokens: jax.Array) -> Any:
        grads = jax.grad(lambda p: amptool.scale_loss(loss_fn(p, tokens), opt_state))(params)
        return tx.step(grads, opt_state, params)

    opt_state, rng = tx.init(params), np.random.default_rng(options.seed)
    for _ in track(range(options.steps), description="training"):
        batch = windows[rng.integers(len(windows), size=options.batch)]
        params, opt_state = jax.block_until_ready(step(params, opt_state, batch))
    scaler = amptool.loss_scale_state(opt_state)
    print(f"The loss scale ended at {scaler.scale:g}; {scaler.skipped_steps} steps were skipped.")
    return params


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Fine-tune GPT-2 on a text file.")
    add = parser.add_argument
    add("text", type=pathlib.Path, help="a UTF-8 file; its end is held out")
    add("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    add("--level", default="O1", type=str.upper, choices=["O0", "OD", "O1", "O2"])
    add("--dtype", default="float16", type=str.lower, choices=["bfloat16", "float16"])
    add("--steps", default=40, type=int)
    add("--batch", default=2, type=int)
    add("--length", default=128, type=int, help="tokens in a window")
    add("--learning-rate", default=1e-4, type=float)
    add("--seed", default=0, type=int)
    add("--compare", action="store_true", help="first, give the loss at each level and dtype")
    add("--save", type=pathlib.Path, help="a new or empty folder for the tuned model")
    return parser


def load(options: argparse.Namespace) -> tuple[Checkpoint, Any, Windows]:
    """Checks the options, the quickest first, and reads what they name."""
    for name, least in {"steps": 0, "batch": 1, "length": 1, "seed": 0}.items():
        if (value := getattr(options, name)) < least:
            raise ValueError(f"--{name} must be at least {least}, got {value}.")
    if not 0 < options.learning_rate < math.inf:
        raise ValueError(f"--learning-rate must be positive, got {options.learning_rate}.")
    if not options.text.exists():
        raise ValueError(f"There is no file {options.text}.")
    if options.save and options.save.exists() and any(options.save.iterdir()):
        raise ValueError(f"--save {options.save} is not empty. Name a new folder.")
    checkpoint = Checkpoint.find(options.model)
    if options.length > (longest := checkpoint.model().n_positions):
        raise ValueError(f"--length can be at most {longest} for this model, got {options.length}.")
    windows = read_windows(options.text, checkpoint.tokenizer(), options.length)
    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
    return checkpoint, checkpoint.params(), windows


def main(argv: Sequence[str] | None = None) -> tuple[float, float]:
    """Returns the held-out loss before and after training."""
    parser = make_parser()
    options = parser.parse_args(argv)
    try:
        checkpoint, params, windows = load(options)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        parser.error(str(error))
    training, held_out = np.split(windows, [-min(math.ceil(len(windows) / 10), MOST_HELD_OUT)])
    print(f"{len(training)} windows to train on, and {len(held_out)} held out.")

    loss_fn = checkpoint.model().loss
    if options.compare:
        compare(loss_fn, params, held_out)
    amp_loss = amptool.autocast(loss_fn, options.level, options.dtype)
    before = after = evaluate(amp_loss, params, held_out)
    print(f"Held-out loss before training: {before:.4f}")
    if options.steps:
        params = train(amp_loss, params, training, options)
        after = evaluate(amp_loss, params, held_out)
        print(f"Held-out loss after training: {after:.4f}")
    if options.save:
        checkpoint.save_as(options.save, params)
    return before, after


if __name__ == "__main__":
    main()
