"""Running any optax transformation over parameters that sit on different devices.

One jitted program cannot take such arguments. So the optimizer is traced over the whole model,
each equation is given to the site that holds its data, and the equations become a few programs
for each site. With clipping by the global norm:

    each stage: sums of squares  ->  hub: the norm  ->  each stage: the update

The hub is where values from several stages meet. It runs on the first stage's device.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.extend import core

from .. import compat
from . import slicing
from .parameters import Model
from .places import Place, move
from .slicing import Piece, variables

Site = int
HUB: Site = -1


class _Spot(NamedTuple):
    """Where an input or output lies. What belongs to no stage rests at the hub."""

    site: Site
    sharding: Any

    def sharding_at(self, place: Place) -> Any:
        """The same sharding, on the mesh that the site's programs use."""
        return jax.NamedSharding(place.mesh, self.sharding.spec) if place.mesh else self.sharding


class _Task(NamedTuple):
    """One program: `lead` is how many transfers lie between it and the end."""

    lead: int
    site: Site


def tracing_config() -> tuple[Any, ...]:
    """The settings that most often change what a function traces to."""
    config: Any = jax.config
    return config.jax_enable_x64, config.jax_default_matmul_precision


class PipelineOptimizer:
    """`init` and `step` for stages at these places, with their compiled programs."""

    def __init__(self, places: Sequence[Place], max_cached: int) -> None:
        self._places = places
        # Traced without shardings, an optimizer does not obey the rules of explicit axes.
        automatic = [place.automatic() for place in places]
        self._sites = list(dict.fromkeys(automatic))
        self._site_of = [self._sites.index(place) for place in automatic]
        self._compiled = functools.lru_cache(max_cached)(self._compile)

    def init(self, tx: Any, models: Sequence[Model], container: Any) -> Any:
        _check_optimizer(tx)
        params = container(self._weights(models))
        return self._run(_init, tx, params=params)

    def step(
        self, tx: Any, grads: Any, state: Any, models: Sequence[Model], extra_args: dict[str, Any]
    ) -> tuple[list[list[jax.Array]], Any]:
        """Each stage's new weights, and the new state."""
        _check_optimizer(tx)
        params = type(grads)(self._weights(models))
        _check_grads(grads, params)
        new = self._run(_step, tx, params=params, grads=grads, state=state, extra_args=extra_args)
        return [jax.tree.leaves(tree) for tree in new["params"]], new["state"]

    def _weights(self, models: Sequence[Model]) -> list[Any]:
        return [
            model.layout.like_gradient(place.put([model.arrays[i] for i in model.layout.weights]))
            for model, place in zip(models, self._places, strict=True)
        ]

    def _run(self, fn: Callable[..., Any], tx: Any, **args: Any) -> Any:
        leaves, treedef = jax.tree.flatten(args)
        types = tuple((aval.shape, aval.dtype, aval.weak_type) for aval in map(jax.typeof, leaves))
        shardings = tuple(x.sharding for x in jax.tree.leaves(args["params"]))
        return self._compiled(fn, tx, treedef, types, shardings, tracing_config())(leaves)

    def _compile(
        self, fn: Callable[..., Any], tx: Any, treedef: Any, types: Any, shardings: Any, config: Any
    ) -> Callable[[list[Any]], Any]:
        args = treedef.unflatten(
            jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in types
        )
        program, result = jax.make_jaxpr(functools.partial(fn, tx), return_shape=True)(**args)
        inputs, outputs = (self._spots(t, args["params"], shardings) for t in (args, result))
        run: Callable[[list[Any]], list[jax.Array]]
        if len(self._sites) > 1:
            run = _Spread(slicing.inlined(program, _take_apart), self._sites, inputs, outputs)
        else:
            run = _in_one_piece(program, self._sites[0], outputs)
        structure: Any = jax.tree.structure(result)

        def placed(leaves: list[Any]) -> Any:
            arrays = run(move(leaves, [spot.sharding for spot in inputs]))
            return structure.unflatten(move(arrays, [spot.sharding for spot in outputs]))

        return placed

    def _spots(self, tree: Any, params: Any, shardings: Sequence[Any]) -> list[_Spot]:
        """Where each leaf of `tree` belongs: with the parameter whose path is in its own."""
        owners = {
            path: (x.shape, sharding)
            for (path, x), sharding in zip(
                jax.tree.leaves_with_path(params), shardings, strict=True
            )
        }

        def spot(path: tuple[Any, ...], x: Any) -> _Spot:
            # Some optimizers keep a small tree of arrays for each parameter.
            ends = range(len(path), 0, -1) if x.shape else [len(path)]
            parts = (path[start:end] for end in ends for start in range(end))
            owner = next((part for part in parts if part in owners), None)
            if owner is None:
                return _Spot(HUB, self._places[0].replicated)
            stage, (shape, sharding) = owner[0].idx, owners[owner]
            whole = self._places[stage].replicated
            return _Spot(self._site_of[stage], sharding if x.shape == shape else whole)

        return [spot(path, x) for path, x in jax.tree.leaves_with_path(tree)]


def _check_optimizer(tx: Any) -> None:
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise ValueError(
            f"tx must be an optax transformation, such as optax.adam(1e-3), got a "
            f"{type(tx).__name__}. It is the first argument."
        )


def _check_grads(grads: Any, params: Any) -> None:
    expected: Any = jax.tree.structure(params)
    if expected != (got := jax.tree.structure(grads)):
        raise ValueError(
            f"grads must have the structure that value_and_grad gives, {expected}, got {got}. "
            "The order is (tx, grads, opt_state, params)."
        )
    for (path, g), p in zip(jax.tree.leaves_with_path(grads), jax.tree.leaves(params), strict=True):
        if jnp.shape(g) != p.shape:
            raise ValueError(
                f"grads{jax.tree_util.keystr(path)} has shape {jnp.shape(g)}, but its parameter "
                f"has {p.shape}. Pass the gradients that value_and_grad gives for these params."
            )


def _with_weak_type(x: Any, weak: bool = False) -> Any:
    """A weak type that came or went with a step would have everything compiled again."""
    aval = jax.typeof(x)
    return x if aval.weak_type == weak else compat.convert(x, aval.dtype, weak)


def _init(tx: Any, params: Any) -> Any:
    return jax.tree.map(_with_weak_type, tx.init(params))


def _step(tx: Any, params: Any, grads: Any, state: Any, extra_args: dict[str, Any]) -> Any:
    if hasattr(tx, "step"):
        new, state = tx.step(grads, state, params, **extra_args)
    else:
        updates, state = tx.update(grads, state, params, **extra_args)
        new = optax.apply_updates(params, updates)
    new = jax.tree.map(lambda x, old: _with_weak_type(x, jax.typeof(old).weak_type), new, params)
    return {"params": new, "state": jax.tree.map(_with_weak_type, state)}


def _size(atom: Any) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))


def _take_apart(eqn: compat.Equation, args: list[Any]) -> Sequence[Any]:
    """Opens the equations that would otherwise bring every stage's arrays to one device."""

    def run(program: compat.Program, args: Sequence[Any]) -> list[Any]:
        return Piece.whole(program)(args, _take_apart)

    if slicing.is_plain_call(eqn):
        return run(compat.programs_of(eqn)[0], args)
    if any(_size(v) > 1 for v in eqn.invars):
        if compat.construct_of(eqn) is compat.Construct.COND and not eqn.effects:
            branches = [run(branch, args[1:]) for branch in compat.programs_of(eqn)]
            return [lax.select_n(args[0], *cases) for cases in zip(*branches, strict=True)]
        if eqn.primitive.name == "amptool_kernel":  # One launch serves many parameters.
            reference = eqn.params["call"].fall_back("over the devices of a pipeline")
            return run(jax.make_jaxpr(reference)(*args), args)
    return compat.bind(eqn, args)


def _site_for(eqn: compat.Equation, sites: dict[core.Var, Site]) -> Site | None:
    """The site of an equation's largest operand, or None if each user should run it for itself."""
    operands = [v for v in variables(eqn.invars) if v in sites]
    sizes = [_size(v) for v in operands]
    spreads_a_scalar = sizes == [1] and any(_size(v) > 1 for v in eqn.outvars)
    if (not operands or spreads_a_scalar) and not eqn.effects:
        return None
    largest = max(sizes, default=0)
    candidates = {sites[v] for v, size in zip(operands, sizes, strict=True) if size == largest}
    return candidates.pop() if len(candidates) == 1 else HUB


def _assign(
    eqns: Sequence[compat.Equation], sites: dict[core.Var, Site], users: dict[int, set[_Task]]
) -> dict[_Task, list[compat.Equation]]:
    """Each task's equations. `sites` comes with the inputs and `users` with the outputs; both fill.

    Everything runs as late as it can, so that little is stored between programs.
    """
    eqn_sites = []
    for eqn in eqns:
        eqn_sites.append(site := _site_for(eqn, sites))
        if site is not None:
            sites.update(dict.fromkeys(eqn.outvars, site))

    bodies = collections.defaultdict(list)
    for eqn, site in zip(reversed(eqns), reversed(eqn_sites), strict=True):
        tasks = set().union(*(users[id(v)] for v in eqn.outvars))
        if site is not None and (tasks or eqn.effects):
            tasks = {_Task(max((t.lead + (t.site != site) for t in tasks), default=0), site)}
        for task in tasks:
            bodies[task].append(eqn)
            for v in eqn.invars:
                users[id(v)].add(task)
    return {task: body[::-1] for task, body in bodies.items()}


class _Spread:
    """A program as several, each at one site. Values go by `id`, since a literal has no hash."""

    def __init__(
        self,
        program: compat.Program,
        places: Sequence[Place],
        inputs: Sequence[_Spot],
        outputs: Sequence[_Spot],
    ) -> None:
        jaxpr = compat.jaxpr_of(program)
        self._places = {HUB: places[0], **dict(enumerate(places))}
        self._inputs = list(zip(jaxpr.invars, inputs, strict=True))
        self._outputs = list(zip(jaxpr.outvars, outputs, strict=True))

        given, constants = set(map(id, jaxpr.invars)), set(jaxpr.constvars)
        sites: dict[Any, Site] = {v: spot.site for v, spot in self._inputs if spot.site != HUB}
        users: dict[int, set[_Task]] = collections.defaultdict(set)
        for v, spot in self._outputs:
            users[id(v)].add(_Task(0, spot.site))
        bodies = _assign(jaxpr.eqns, sites, users)
        # An output comes from the last task at its site, unless it is made elsewhere or earlier.
        results: dict[_Task, dict[int, tuple[Any, Any]]] = collections.defaultdict(dict)
        for v, spot in self._outputs:
            last = _Task(0, spot.site)
            floats = isinstance(v, core.Literal) or v not in sites
            if id(v) not in given and (floats or (sites[v], users[id(v)]) == (spot.site, {last})):
                results[last][id(v)] = v, spot.sharding_at(self._places[spot.site])

        self._tasks = []
        for task in sorted({*bodies, *results}, reverse=True):
            body = bodies.get(task, [])
            defined = [v for eqn in body for v in eqn.outvars]
            local = constants.union(defined)
            reads = [v for v in variables(v for eqn in body for v in eqn.invars) if v not in local]
            sent = {id(v): (v, None) for v in defined if v in sites and users[id(v)] - {task}}
            made = {**sent, **results[task]}.values()
            piece = Piece(program, body, reads, [v for v, _ in made])
            self._tasks.append((task.site, piece, _jit(piece, [s for _, s in made])))

    def __call__(self, args: list[Any]) -> list[jax.Array]:
        values = {id(v): x for (v, _), x in zip(self._inputs, args, strict=True)}
        copies: dict[tuple[int, Site], jax.Array] = {}

        def nearest(v: Any, site: Site) -> Any:
            return copies.get((id(v), site), values[id(v)])

        for site, piece, run in self._tasks:
            operands = self._places[site].put([nearest(v, site) for v in piece.invars])
            arrays = [*operands, *run(operands)]
            for v, x in zip([*piece.invars, *piece.outvars], arrays, strict=True):
                copies[id(v), site] = x
                values.setdefault(id(v), x)
        return [nearest(v, spot.site) for v, spot in self._outputs]


def _in_one_piece(
    program: compat.Program, place: Place, outputs: Sequence[_Spot]
) -> Callable[[list[Any]], list[jax.Array]]:
    run = _jit(Piece.whole(program), [spot.sharding_at(place) for spot in outputs])
    return lambda args: run(place.put(args))


def _jit(piece: Piece, out_shardings: list[Any]) -> Callable[[list[Any]], list[jax.Array]]:
    def optimizer(args: list[Any]) -> list[Any]:
        return piece(args)

    return jax.jit(optimizer, out_shardings=out_shardings)
