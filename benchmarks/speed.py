"""Times forward and backward passes: amptool against float32, hand-cast Flax and PyTorch.

    python -m benchmarks.speed                        # everything
    python -m benchmarks.speed --models gpt --columns O2 torch.compile

Each model and framework gets a process. They compile `--jobs` at a time, and are then timed one
after another, with the device otherwise idle. A model whose columns all ran has its figures in the
docs replaced, so the columns that are compared always come from one run.
"""

import argparse
import json
import os
import pathlib
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from . import method, report
from .method import COLUMNS

DOCS = pathlib.Path(__file__).parent.parent / "docs"


class Worker:
    def __init__(self, framework: str, model: str, batch: int, columns: Sequence[str]) -> None:
        self.model, self.columns = model, columns
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                f"{__package__}.{framework}_worker",
                model,
                str(batch),
                *columns,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        )
        self.messages = self._read()

    def _read(self) -> Iterator[Any]:
        for line in self.process.stdout or ():
            if line.startswith(method.PREFIX):
                yield json.loads(line.removeprefix(method.PREFIX))

    def measure(self) -> Iterator[dict[str, Any]]:
        assert self.process.stdin
        self.process.stdin.close()
        rows = {row["column"]: row for row in self.messages}
        failure = {"failure": f"its process ended with status {self.process.wait()}"}
        for column in self.columns:
            yield {"model": self.model, "column": column, **rows.get(column, failure)}


def run(models: Sequence[str], columns: Sequence[str], batch: int, jobs: int) -> list[Any]:
    tasks = [
        (framework, model, batch, wanted)
        for model in models
        for framework, own in (("jax", method.JAX_COLUMNS), ("torch", method.TORCH_COLUMNS))
        if (wanted := [column for column in own if column in columns])
    ]
    rows = []
    for start in range(0, len(tasks), jobs):
        workers = [Worker(*task) for task in tasks[start : start + jobs]]
        for worker in workers:
            next(worker.messages, None)
            print(f"Compiled {worker.model}: {', '.join(worker.columns)}", flush=True)
        for row in (row for worker in workers for row in worker.measure()):
            print(json.dumps(row), flush=True)
            rows.append(row)
    return rows


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--models", nargs="+", choices=method.WORKLOADS, default=[*method.WORKLOADS]
    )
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=[*COLUMNS])
    parser.add_argument("--batch", type=int, default=0, help="in place of each model's own")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once")
    options = parser.parse_args(argv)
    if options.jobs < 1 or options.batch < 0:
        parser.error("--jobs and --batch must be positive")

    rows = run(options.models, options.columns, options.batch, options.jobs)
    print(report.tables(rows))
    failed = any("failure" in row for row in rows)
    if not options.batch and set(options.columns) == set(COLUMNS):
        report.publish(rows, DOCS)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
