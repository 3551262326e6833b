"""A plan of any size on one screen."""

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from .. import names
from ..display import Paragraph, Part, Table, count, percent
from .graph import F32
from .rewrites.base import Rewrite
from .sources import brief

if TYPE_CHECKING:
    from .plan import Decision, Plan

T = TypeVar("T")

_OPS, _SITES, _SCOPES = 5, 3, 10  # The most rows in each kind of table.
_LOW = frozenset(names.LOW_DTYPES.values())


def parts_of(plan: "Plan") -> Iterator[Part]:
    decisions = plan.decisions
    moved = [d for d in decisions if d.on_cpu]
    share = f"{percent(plan.low_precision_flops)} of matmul and convolution FLOPs in 16 bits"
    if not any(d.flops for d in decisions):
        share = "no matmul or convolution"
    yield Paragraph(f"{plan.title}: {share}", strong=True)
    yield Paragraph(
        f"{count(len(decisions), 'op')}, {sum(d.dtype in _LOW for d in decisions):,} in 16 bits;"
        f" {count(plan.casts, 'cast')}; {count(len(plan.rewrites), 'rewrite')};"
        f" {count(len(moved), 'CPU fallback')}"
    )
    wide = (d for d in decisions if d.dtype is not None and d.dtype == F32 and not d.on_cpu)
    yield _ops("Costliest ops left in float32", wide, _OPS)
    yield _ops("Moved to the CPU", moved, _SITES)
    yield _rewrites("Rewritten", plan.rewrites)
    yield _rewrites("Not rewritten", plan.declined)
    if any(d.scope for d in decisions):
        yield _scopes(decisions)


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _cost(group: Sequence["Decision"]) -> tuple[int, int]:
    return sum(d.flops for d in group), sum(d.size for d in group)


def _amount(number: float) -> str:
    for prefix in ("", "k", "M", "G", "T", "P"):
        if number < 999.5 or prefix == "P":
            break
        number /= 1000
    return f"{number:.3g}{prefix}" if number else ""


def _ops(title: str, decisions: Iterable["Decision"], limit: int) -> Table:
    groups = _grouped(decisions, lambda d: (d.primitive, d.source, d.reason))
    rows = [
        (g[0].primitive, f"{len(g):,}", *map(_amount, _cost(g)), brief(g[0].source), g[0].reason)
        for g in sorted(groups, key=_cost, reverse=True)
    ]
    return Table(title, ("op", ">uses", ">FLOPs", ">elements", "line", "why"), rows, limit)


def _rewrites(title: str, sites: Iterable[Rewrite]) -> Table:
    rows = [
        (site.name, f"{uses:,}", brief(site.source), site.reason)
        for site, uses in collections.Counter(sites).most_common()
    ]
    return Table(title, ("rewrite", ">uses", "line", "detail"), rows, _SITES)


def _scopes(decisions: Sequence["Decision"]) -> Table:
    labels = _labels({d.scope for d in decisions})
    groups = _grouped(decisions, lambda d: labels[d.scope])
    if len(groups) > _SCOPES:
        groups.sort(key=_cost, reverse=True)
    rows = []
    for group in groups:
        low = [d for d in group if d.dtype in _LOW]
        flops = _cost(group)[0]
        share = percent(_cost(low)[0] / flops) if flops else ""
        label = labels[group[0].scope] or "(no scope)"
        rows.append((label, f"{len(group):,}", f"{len(low):,}", _amount(flops), share))
    columns = "scope", ">ops", ">16-bit ops", ">FLOPs", ">16-bit FLOPs"
    return Table("By scope", columns, rows, _SCOPES)


def _labels(scopes: set[str]) -> dict[str, str]:
    """The row of each scope: the finest grouping that fits, with `block_*` for numbered layers."""
    depths = range(1, max(scope.count("/") for scope in scopes) + 2)
    cuts = [{scope: "/".join(scope.split("/")[:depth]) for scope in scopes} for depth in depths]
    folded = [{scope: re.sub(r"\d+", "*", label) for scope, label in cut.items()} for cut in cuts]

    def rows(labels: dict[str, str]) -> int:
        return len(set(labels.values()))

    best = max((x for x in (*cuts, *folded) if rows(x) <= _SCOPES), key=rows, default=None)
    if best and len(set(best.values()) - {""}) > 1:
        return best
    # One row would say nothing: the costliest of many say more.
    return next((cut for cut in cuts if rows(cut) > _SCOPES), cuts[-1])
