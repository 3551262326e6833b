"""The first planning pass: what each op is, before looking at its neighbours."""

import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .. import compat, ops
from ..policy import Policy
from .graph import CARRY, F32, LINK, Node, castable_dtype
from .regions import in_scope


class Role(enum.Enum):
    WHITE = enum.auto()  # Runs in 16 bits, on its own copy of each operand.
    BLACK = enum.auto()  # Runs in float32, and its result may not fit 16 bits.
    FOLLOW = enum.auto()  # Follows its inputs.
    MOVE = enum.auto()  # Follows its inputs, and changes no value.
    CAST = enum.auto()  # Keeps its traced result dtype.
    FIXED = enum.auto()  # Keeps all its traced dtypes.
    LINK = enum.auto()  # Takes a value into or out of control flow, in its traced dtype.


class Casting(NamedTuple):
    role: Role
    reason: str = ""
    asked: bool = False  # Whether the user's own options or code made it so.


def casting_of(node: Node, policy: Policy) -> Casting:
    """The role of a node, by precedence: regions, the device, custom lists, default lists."""
    op, eqn = node.op, node.eqn
    if op in (LINK, CARRY):
        return Casting(Role.LINK)
    if policy.level == "O0":
        return Casting(Role.FIXED, "level O0 changes nothing", asked=True)
    if node.region.settled:
        return Casting(Role.FIXED, "an inner autocast decides", asked=True)
    if op == "convert_element_type" and _retypes(node):
        return Casting(Role.CAST, "explicit cast")
    if other := _uncastable_float(node):
        return Casting(Role.FIXED, f"{other} is left as written")
    if not node.floats:
        return Casting(Role.FIXED, "no floating operand")

    lacking = next(
        (d for d in (policy.dtype, node.floats[0].traced) if d and policy.device.lacks(op, d)), None
    )
    retypable = op in ops.RETYPABLE or op == "convert_element_type"
    if not (retypable or lacking) or eqn.params.get("out_dtype"):
        return Casting(Role.FIXED, _why_fixed(node))
    if node.region.full_precision:
        return Casting(Role.BLACK, "inside full_precision", asked=True)
    for pattern in policy.scopes:
        if in_scope(node.region.scope, pattern):
            return Casting(Role.BLACK, f"in the full-precision scope {pattern!r}", asked=True)
    if lacking:
        return Casting(Role.BLACK, f"unsupported: {policy.device.name} has no {lacking} kernel")
    if op in policy.custom_black:
        return Casting(Role.BLACK, "on the custom black list", asked=True)
    if op in ops.WHITE:
        return _product_casting(node)
    if op in policy.custom_white:
        return Casting(Role.WHITE, "on the custom white list")
    if op in ops.BLACK:
        return Casting(Role.BLACK, "on the black list")
    if op == "mul" and node.inputs[0] is node.inputs[1]:
        return Casting(Role.BLACK, "a square")
    return Casting(Role.FOLLOW if op in ops.ELEMENTWISE or op in ops.SELECTIONS else Role.MOVE)


def _retypes(node: Node) -> bool:
    """Whether a cast does more than set the weak type."""
    return bool(node.inputs[0].aval.dtype != node.outputs[0].aval.dtype)


def _uncastable_float(node: Node) -> Any:
    """A float64, float8 or complex dtype that the op works in, if any."""
    for value in (*node.inputs, *node.outputs):
        if not value.traced and isinstance(value.aval, jax.core.ShapedArray):
            dtype = value.aval.dtype
            # An op that has no 16-bit kernel is float32 for that reason, be its result complex.
            if jnp.issubdtype(dtype, jnp.inexact) and node.op not in ops.FLOAT32_ONLY:
                return dtype
    return None


def _why_fixed(node: Node) -> str:
    if compat.construct_of(node.eqn):
        return "random-number code runs as written"
    if node.op in ops.ALL:
        return "depends on its dtype, so it runs as written"
    return "unknown primitive, so it runs as written"


def _product_casting(node: Node) -> Casting:
    """The role of a matmul or convolution."""
    lhs, rhs = node.inputs[:2]
    precision = node.eqn.params["precision"]
    if not (lhs.traced and rhs.traced):
        return Casting(Role.FIXED, "an operand is not floating")
    if precision is not None and not _is_default(precision):
        return Casting(Role.FIXED, f"asks for precision={_describe(precision)}")
    if contracted_size(node.eqn) == 1:
        return Casting(Role.BLACK, "an elementwise product: it sums nothing", asked=True)
    if lhs is rhs and node.op == "dot_general" and _pairs_each_element_with_itself(node.eqn):
        return Casting(Role.BLACK, "a sum of squares", asked=True)
    return Casting(Role.WHITE, "on the white list")


def _is_default(precision: Any) -> bool:
    parts = precision if isinstance(precision, tuple) else (precision,)
    return all(part in (None, lax.Precision.DEFAULT, lax.DotAlgorithmPreset.DEFAULT) for part in parts)


def _describe(precision: Any) -> str:
    parts = precision if isinstance(precision, tuple) else (precision,)
    return ", ".join(dict.fromkeys(getattr(part, "name", str(part)) for part in parts))


def _pairs_each_element_with_itself(eqn: compat.Equation) -> bool:
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = eqn.params["dimension_numbers"]
    lhs_axes, rhs_axes = (*lhs_sum, *lhs_batch), (*rhs_sum, *rhs_batch)
    return lhs_axes == rhs_axes and len(lhs_axes) == len(shape_of(eqn.invars[0]))


def shape_of(atom: Any) -> tuple[Any, ...]:
    return tuple(atom.aval.shape)


def contracted_size(eqn: compat.Equation) -> Any:
    """How many products a matmul or convolution adds up for each element of its result."""
    lhs, rhs = map(shape_of, eqn.invars[:2])
    if eqn.primitive.name == "conv_general_dilated":
        return math.prod(rhs[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[1:])
    if eqn.primitive.name == "ragged_dot_general":
        numbers = eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    else:
        numbers = eqn.params["dimension_numbers"]
    return math.prod(lhs[axis] for axis in numbers[0][0])


def keeps_wide_result(eqn: compat.Equation) -> bool:
    """Whether a product of 16-bit operands asks for a float32 result."""
    operands = {castable_dtype(v.aval) for v in eqn.invars[:2]}
    return F32 not in operands and castable_dtype(eqn.outvars[0].aval) == F32
