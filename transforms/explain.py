"""The plan as the user reads it: as data, and on one screen."""

import collections
import dataclasses
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp

from .. import display
from ..display import Paragraph, Part, Table, count, percent
from ..kernels.float8.quantize import E4M3
from ..kernels.fused import Target
from .ir.costs import flops_of, repeats_of, size_of
from .ir.dtypes import F32, Dtype, first_dtype
from .ir.graph import CARRY, LINK, Body, Node, Value, hidden_products
from .ir.jaxpr_utils import equations_inside
from .ir.source_info import brief, source_in_function, source_of
from .planning.cpu_placement import cause_in_derivative
from .planning.epilogues import epilogues_in
from .planning.gradient_dtypes import held_in_float32
from .planning.planner import Planner
from .planning.products.verdicts import NOT_IN_FLOAT8
from .rewrites.driver import Rewrite, Rewriter

T = TypeVar("T")

_STORED = "its loop stores this in 16 bits, unless it is differentiated"
_OPS, _SITES, _SCOPES = 5, 3, 10  # The most rows in each kind of table.


@dataclasses.dataclass(frozen=True)
class Decision:
    """How one op runs, and why.

    Attributes:
        primitive: The op's name.
        dtype: The dtype of its first floating operand, or else of its first operand or result.
        reason: Why it has that dtype and place.
        source: "file:line" of the user's code that led to it.
        scope: The `jax.named_scope`s around it, joined by "/".
        on_cpu: Whether it was moved off the device.
        flops: Of a matmul or convolution, over all steps of the scans around it. Otherwise 0.
        size: The elements of its largest operand or result, over those steps too.

    Example:
        >>> import amptool, jax.numpy as jnp
        >>> (decision,) = amptool.autocast(jnp.exp).explain(jnp.ones(3)).decisions
        >>> decision.primitive, str(decision.dtype), decision.reason
        ('exp', 'float32', 'on the black list')
    """

    primitive: str
    dtype: Any
    reason: str
    source: str
    scope: str
    on_cpu: bool = False
    flops: int = 0
    size: int = 0


@dataclasses.dataclass(frozen=True)
class Risk:
    """A matmul or convolution that stays 16-bit for speed, though that may hurt.

    Attributes:
        source: "file:line" of the user's code.
        reason: What the dataflow shows.
        remedy: How to find out whether it hurts, and what to do then.
        scope: The `jax.named_scope`s around it, joined by "/".

    Example:
        >>> import amptool, jax, jax.numpy as jnp, warnings
        >>> power = lambda a, v: jax.lax.fori_loop(0, 100, lambda _, v: a @ v, v)
        >>> with warnings.catch_warnings(action="ignore"):
        ...     (risk,) = amptool.autocast(power).explain(jnp.eye(8), jnp.ones(8)).risks
        >>> risk.reason
        'a linear recurrence compounds its error'
    """

    source: str
    reason: str
    remedy: str
    scope: str = ""


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(display.Report):
    """What `autocast` does to one call. It prints as a report of one screen.

    Attributes:
        decisions: One for each op, in program order, looking inside jit, control flow and
            custom derivatives.
        rewrites: One entry for each place where a subgraph was replaced.
        declined: The near misses: places that a rewrite left alone, each with the reason.
        casts: How many conversions the plan adds to the forward pass. An array that several ops
            need in one dtype counts once.
        title: The level, dtype and device that were planned for.
        risks: The matmuls and convolutions that may need float32, where that would be most of the
            work. Ordinary models have none.

    Example:
        >>> import amptool, jax.numpy as jnp
        >>> plan = amptool.autocast(jnp.matmul).explain(jnp.ones((2, 3)), jnp.ones((3, 4)))
        >>> plan.low_precision_flops, plan.casts
        (1.0, 3)
        >>> [(row["primitive"], row["dtype"], row["flops"]) for row in plan.rows()]
        [('dot_general', 'bfloat16', 48)]
    """

    decisions: tuple[Decision, ...]
    rewrites: tuple[Rewrite, ...] = ()
    declined: tuple[Rewrite, ...] = ()
    casts: int = 0
    title: str = "Plan"
    risks: tuple[Risk, ...] = ()

    @property
    def low_precision_flops(self) -> float:
        """The share of matmul and convolution FLOPs in 16 bits or fewer, from 0 to 1."""
        low = sum(d.flops for d in self.decisions if _is_low(d.dtype))
        return low / (sum(d.flops for d in self.decisions) or 1)

    @property
    def float8_flops(self) -> float:
        """The share in float8, which is part of `low_precision_flops`."""
        float8 = sum(d.flops for d in self.decisions if _is_low(d.dtype) and d.dtype.itemsize == 1)
        return float8 / (sum(d.flops for d in self.decisions) or 1)

    def rows(self) -> list[dict[str, Any]]:
        """The decisions, as dicts of Python numbers and strings."""
        return [display.plain(decision) for decision in self.decisions]

    def _parts(self) -> Iterator[display.Part]:
        return _parts_of(self)


def describe(planner: Planner, rewriter: Rewriter) -> Plan:
    remarks: dict[Node | None, str] = collections.defaultdict(str)
    for node, remark in dict.fromkeys(_remarks(planner, planner.graph.root)):
        remarks[node] += remark
    decisions = (d for n in planner.graph.nodes for d in _decisions(n, planner, remarks[n]))
    policy = planner.policy
    level = "As written" if policy.level == "O0" else f"{policy.level} in {policy.dtype}"
    title = f"{level} on {policy.device.name}"
    risks = tuple(_risk(n, planner.risks[n]) for n in planner.graph.nodes if n in planner.risks)
    return Plan(
        tuple(decisions), rewriter.applied, rewriter.declined, _casts(planner), title, risks
    )


def _risk(node: Node, reason: str) -> Risk:
    source = source_of(node)
    place = brief(source) if source_in_function(node) else "the layer that runs it"
    remedy = f"If compare_accuracy shows that it hurts, put {place} inside full_precision."
    return Risk(source, reason, remedy, node.region.scope)


def _is_low(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 2


def _remarks(planner: Planner, body: Body) -> Iterator[tuple[Node | None, str]]:
    """What the plan of a whole body adds to the reasons of some ops."""
    for y in held_in_float32(planner, body).values():
        yield y.producer, "; its many readers' gradients are summed in float32"
    for up, place, down in epilogues_in(planner, body):
        target = Target(frozenset(), body.nodes[place].outputs[0].aval.sharding.mesh)
        proviso = ", if each device's part is large enough" * target.is_automatic
        if up:
            yield body.nodes[up[0]], f"; in one kernel with the activation after it{proviso}"
        if down:
            remark = f"; its gradient is in one kernel with the activation's{proviso}"
            yield body.nodes[down[0]], remark
    for inner in (inner for node in body.nodes for inner in node.bodies):
        yield from _remarks(planner, inner)


def _casts(planner: Planner) -> int:
    reads: set[tuple[Value, Dtype]] = {
        (y, y.traced) for y in planner.graph.root.outputs if y.traced
    }
    for node, (dtype, _) in planner.choices.items():
        narrowed = node.narrowable
        reads.update((x, dtype if dtype and x in narrowed else x.traced) for x in node.floats)
    arrays = ((x, dtype) for x, dtype in reads if x.constant is None or x.aval.shape)
    return sum(planner.dtype_of(x) != dtype for x, dtype in arrays)


def _decisions(node: Node, planner: Planner, remark: str) -> Iterator[Decision]:
    if node.op in (LINK, CARRY):
        return
    dtype, reason = planner.choices[node]
    source, scope, repeats = source_of(node), node.region.scope, repeats_of(node)
    dtype = E4M3 if planner.float8_of(node) else dtype or first_dtype(node.eqn)
    storage = planner.loop_storage.storage
    if node.outputs and (y := node.outputs[0]) in storage.narrow:
        if y in storage.also_wide:
            reason += "; its loop has a 16-bit copy too, unless it is differentiated"
        elif dtype == F32:
            dtype, reason = storage.narrow[y], _STORED
    moved = node in planner.moves
    if cause := not moved and cause_in_derivative(node.eqn, planner.policy):
        reason += f"; {cause}"
    reason += remark
    costs = repeats * flops_of(node.eqn), repeats * size_of(node.eqn)
    yield Decision(node.op, dtype, reason, source, scope, moved, *costs)
    for eqn in equations_inside(node.eqn) if moved else hidden_products(node):
        why = f"inside {node.op}: {reason}"
        costs = repeats * flops_of(eqn), repeats * size_of(eqn)
        yield Decision(eqn.primitive.name, first_dtype(eqn), why, source, scope, moved, *costs)


def _parts_of(plan: Plan) -> Iterator[Part]:
    decisions = plan.decisions
    moved = [d for d in decisions if d.on_cpu]
    share = f"{percent(plan.low_precision_flops)} of matmul and convolution FLOPs in 16 bits"
    if plan.float8_flops:
        share += f" or fewer, {percent(plan.float8_flops)} in float8"
    if not any(d.flops for d in decisions):
        share = "no matmul or convolution"
    yield Paragraph(f"{plan.title}: {share}", strong=True)
    yield Paragraph(
        f"{count(len(decisions), 'op')}, {sum(_is_low(d.dtype) for d in decisions):,} in 16 bits;"
        f" {count(plan.casts, 'cast')}; {count(len(plan.rewrites), 'rewrite')};"
        f" {count(len(moved), 'CPU fallback')}"
    )
    yield from _risks(plan.risks)
    wide = (d for d in decisions if d.dtype is not None and d.dtype == F32 and not d.on_cpu)
    yield _ops("Costliest ops left in float32", wide, _OPS)
    declined = (d for d in decisions if d.reason.startswith(NOT_IN_FLOAT8))
    yield _ops("Costliest matmuls left in 16 bits", declined, _SITES)
    yield _ops("Moved to the CPU", moved, _SITES)
    yield _rewrites("Rewritten", plan.rewrites, kernels=True)
    yield _rewrites("Not rewritten", plan.declined, kernels=False)
    if any(d.scope for d in decisions):
        yield _scopes(decisions)


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _cost(group: Sequence[Decision]) -> tuple[int, int]:
    return sum(d.flops for d in group), sum(d.size for d in group)


def _amount(number: float) -> str:
    for prefix in ("", "k", "M", "G", "T", "P"):
        if number < 999.5 or prefix == "P":
            break
        number /= 1000
    return f"{number:.3g}{prefix}" if number else ""


def _ops(title: str, decisions: Iterable[Decision], limit: int) -> Table:
    groups = _grouped(decisions, lambda d: (d.primitive, d.source, d.reason))
    rows = [
        (g[0].primitive, f"{len(g):,}", *map(_amount, _cost(g)), brief(g[0].source), g[0].reason)
        for g in sorted(groups, key=_cost, reverse=True)
    ]
    return Table(title, ("op", ">uses", ">FLOPs", ">elements", "line", "why"), rows, limit)


def _rewrites(title: str, sites: Iterable[Rewrite], kernels: bool) -> Table:
    rows = [
        (site.name, f"{uses:,}", brief(site.source), kernels * (site.kernel or ""), site.reason)
        for site, uses in collections.Counter(sites).most_common()
    ]
    return Table(title, ("rewrite", ">uses", "line", "kernel", "detail"), rows, _SITES)


def _risks(risks: Sequence[Risk]) -> Iterator[Part]:
    sites = collections.Counter((brief(risk.source), risk.reason) for risk in risks)
    rows = [(f"{uses:,}", *site) for site, uses in sites.most_common()]
    yield Table("Risks: left in 16 bits for speed", (">uses", "line", "why"), rows, _SITES)
    if risks:
        yield Paragraph(risks[0].remedy, alarm=True)


def _scopes(decisions: Sequence[Decision]) -> Table:
    labels = scope_labels({d.scope for d in decisions})
    groups = _grouped(decisions, lambda d: labels[d.scope])
    if len(groups) > _SCOPES:
        groups.sort(key=_cost, reverse=True)
    rows = []
    for group in groups:
        low = [d for d in group if _is_low(d.dtype)]
        flops = _cost(group)[0]
        share = percent(_cost(low)[0] / flops) if flops else ""
        label = labels[group[0].scope] or "(no scope)"
        rows.append((label, f"{len(group):,}", f"{len(low):,}", _amount(flops), share))
    columns = "scope", ">ops", ">16-bit ops", ">FLOPs", ">16-bit FLOPs"
    return Table("By scope", columns, rows, _SCOPES)


def scope_labels(scopes: set[str]) -> dict[str, str]:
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
