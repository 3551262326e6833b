"""The `norm` and `activation` rewrites: what they find, and how they compose."""

import functools
import itertools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import row_cases as cases
from helpers import eps
from jax.sharding import AxisType
from row_cases import ACTIVATIONS, NORMS, arguments, errors, model, two, with_gradients

import amptool
from amptool.compat import HAS_MOSAIC_KERNELS
from amptool.kernels.rows import kernel, stages

pytestmark = pytest.mark.usefixtures("on_cpu")
needs_kernels = pytest.mark.skipif(not HAS_MOSAIC_KERNELS, reason="needs jax 0.11.2")
BOTH = "norm", "activation"
HOPPER = amptool.Device("hopper", platform="cuda", compute_capability=9.0)
rewritten = functools.partial(amptool.autocast, level="O2", rewrites=BOTH)
# Through two bfloat16 matmuls, and a ReLU that their rounding can flip.
TOLERANCE = 10 * eps("bfloat16")


@pytest.fixture
def in_xla(monkeypatch):
    """Has XLA evaluate the kernel's formulas, on each device's part, where the kernel would."""
    monkeypatch.setattr(kernel.RowKernel, "needs_gpu", False)
    monkeypatch.setattr(stages, "tiling_for", lambda launch: None)
    jax.clear_caches()


def arrays_only(tree):
    return [x for x in jax.tree.leaves(tree) if x.size > 1]


def assert_close(found, expected, tolerance=TOLERANCE):
    assert max(errors(arrays_only(found), arrays_only(expected))) < tolerance


@pytest.mark.parametrize("case", NORMS + ACTIVATIONS)
def test_the_users_equations_run_where_no_kernel_can(case):
    fn, args = model(case, 3), arguments()
    (found,) = rewritten(fn).explain(*args).rewrites
    assert (found.name, found.kernel) == ("norm" if case in NORMS else "activation", "xla")
    assert found.source.startswith(cases.__file__)
    assert_close(with_gradients(rewritten(fn))(*args), with_gradients(fn)(*args))


@pytest.mark.parametrize("level", ["OD", "O1", "O2"])
@pytest.mark.parametrize("case", [cases.layer_norm, cases.batch_norm, cases.gelu])
def test_the_plan_keeps_its_dtypes(case, level):
    plans = (
        amptool.autocast(model(case), level, rewrites=names).explain(*arguments())
        for names in (BOTH, False)
    )
    new, old = (sorted((d.primitive, str(d.dtype)) for d in plan.decisions) for plan in plans)
    assert new == old


def large(case, width=768, rows=8192):
    args = jax.eval_shape(lambda: arguments((1, 2, width)))
    return model(case), args[0], jax.ShapeDtypeStruct((2, rows // 2, width), "float32")


@needs_kernels
@pytest.mark.parametrize(
    ("program", "device", "expected"),
    [
        (large(cases.layer_norm), HOPPER, [("norm", "mosaic")]),
        (large(cases.batch_norm), HOPPER, [("norm", "mosaic")]),
        (large(cases.group_norm), HOPPER, [("norm", "mosaic")]),
        (large(cases.gelu), HOPPER, [("activation", "mosaic")]),
        (large(cases.swiglu), HOPPER, [("activation", "mosaic")]),
        (large(cases.layer_norm_with_gelu), HOPPER, [("norm", "mosaic")]),
        (large(cases.layer_norm_with_gelu, 16384), HOPPER, [("activation", "mosaic")]),
        (large(cases.layer_norm, rows=64), HOPPER, []),
        (large(cases.layer_norm), "cpu", []),
        (
            large(cases.gelu),
            amptool.Device("a100", platform="cuda", compute_capability=8.0),
            [("recompute", "xla")],
        ),
    ],
)
def test_by_default_they_apply_where_they_are_faster(program, device, expected):
    fn, *args = program
    plan = amptool.autocast(fn, device=device).explain(*args)
    assert [(r.name, r.kernel) for r in plan.rewrites] == expected


@needs_kernels
@pytest.mark.parametrize("case", [cases.batch_norm, cases.group_norm])
@pytest.mark.parametrize(("image", "expected"), [((64, 64), ["norm"]), ((16, 16, 16), [])])
def test_by_default_volumes_are_left_to_xla(case, image, expected):
    fn, p, _ = large(case)
    x = jax.ShapeDtypeStruct((2, *image, 768), "float32")
    assert [r.name for r in amptool.autocast(fn, device=HOPPER).explain(p, x).rewrites] == expected


def gated_by_row(p, x, h):
    return jax.nn.gelu(h * x[..., :1]), ()


@needs_kernels
@pytest.mark.parametrize("case", [cases.gelu, cases.layer_norm_with_gelu, gated_by_row])
@pytest.mark.parametrize(("rows", "width"), [(256, 64), (256, 1000), (256, 63), (4, 64)])
def test_the_plan_names_the_kernel_only_if_both_passes_run_it(case, rows, width):
    fn, *args = large(case, width, rows)
    wrapped = rewritten(fn, device=HOPPER)
    kernels = [r.kernel for r in wrapped.explain(*args).rewrites]
    text = with_gradients(wrapped).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    fits = rows > 4 and (width == 64 or case is cases.gelu)
    assert (kernels == ["mosaic"], text.count("custom_call @mosaic_gpu")) == (fits, 2 * fits)


def channels_first(p, x, h):
    return jax.vmap(eqx.nn.GroupNorm(4, 64))(h.mT).mT, ()


def with_the_batchs_mean(p, x, h):
    return (h - h.mean((0, 1))) * jax.lax.rsqrt(jnp.square(h).mean(1, keepdims=True)), ()


def odd_width(p, x, h):
    return cases.rms(h[..., :63], 1.0) @ p["in"][:63], ()


def three_channels(p, x, h):
    return jax.nn.standardize(h[..., :3], (0, 1)) @ p["in"][:3], ()


def probit(p, x, h):
    return jnp.log(jax.lax.erfc(cases.rms(h, p["scale"])) / 2), ()


def halves(p, x, h):
    gate, value = jnp.split(jnp.tile(h, 2), 2, -1)
    return jax.nn.gelu(gate) * value, ()


def in_full_precision(p, x, h):
    return amptool.full_precision(cases.rms)(h, p["scale"]), ()


def with_a_detour(p, x, h):
    stream = x + h
    return cases.rms(stream, p["scale"]) * jnp.sort(stream), stream


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (channels_first, "with channels last"),
        (with_the_batchs_mean, "within each example, and over all of them too"),
        (odd_width, "no tile for rows of 63"),
        (three_channels, "no tile for rows of 3"),
        (probit, "erfc would round small results to 0"),
        (halves, "comes of a split"),
        (in_full_precision, "full-precision region"),
        (with_a_detour, "has to wait for its own results"),
    ],
)
def test_near_misses_are_reported(case, reason):
    plan = rewritten(model(case)).explain(*arguments())
    assert not plan.rewrites
    assert reason in plan.declined[0].reason


def test_two_norms_do_not_wait_for_each_other(in_xla):
    def crossed(p, x, h):
        a, b = x + h, x + 2 * h[::-1]
        return cases.rms(a, p["scale"]) + b @ p["in"], cases.rms(b, p["scale"]) + a @ p["in"]

    fn, args = model(crossed), arguments()
    plan = rewritten(fn).explain(*args)
    assert len(plan.rewrites) == 1
    assert "has to wait for its own results" in plan.declined[0].reason
    assert_close(with_gradients(rewritten(fn))(*args), with_gradients(fn)(*args))


@pytest.mark.parametrize(
    "small", [lambda y: jax.nn.softplus(9 * y), lambda y: jnp.expm1(jnp.exp(5 * y - 16))]
)
def test_small_results_keep_their_digits(in_xla, small):
    def fn(x):
        return jnp.log(small(cases.rms(x, 1.0)))

    x = arguments()[1]
    found = with_gradients(rewritten(fn, level="OD", require="norm"))(x)
    assert_close(found, with_gradients(fn)(x), 2e-5)


def test_a_users_own_derivative_stays_outside(in_xla):
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, g: (-3 * g,))

    def case(p, x, h):
        return reverse(cases.rms(reverse(h) + jax.lax.stop_gradient(x), p["scale"])), ()

    fn, args = model(case), arguments()
    found = with_gradients(rewritten(fn, require="norm"))(*args)
    assert_close(found, with_gradients(fn)(*args))


def loss_of(fn):
    return lambda p, x: jnp.sum(jnp.sin(fn(p, x)[0][0]))


def in_a_scan(fn, p, x):
    total = lambda p: jax.lax.map(lambda x: loss_of(fn)(p, x), two(x)).sum()  # noqa: E731
    return jax.grad(total)(p)


TRANSFORMS = cases.TRANSFORMS | {
    "second derivative": lambda f, *args: jax.jvp(jax.grad(loss_of(f)), args, args),
    "scan": in_a_scan,
}


def centred_as_a_whole(p, x, h):
    return cases.rms(x - x.mean(), p["scale"]), ()


@pytest.mark.parametrize(
    ("case", "transform"),
    [
        *itertools.product(
            [cases.layer_norm, cases.batch_norm, cases.group_norm, cases.gelu], TRANSFORMS
        ),
        (centred_as_a_whole, "grad of vmap"),
    ],
)
def test_transformations(in_xla, monkeypatch, case, transform):
    # Without a GPU to ask about, only this stands between `vmap` and the formulas.
    own = kernel.RowKernel.obstacle
    monkeypatch.setattr(kernel, "mosaic_obstacle", lambda capability: None)
    monkeypatch.setattr(
        "amptool.kernels.fused._chip_obstacle", lambda op, each, target: own(each, op, 9.0)
    )
    fn, args = model(case, 3), jax.tree.map(jnp.asarray, arguments())
    found, expected = (
        jax.jit(functools.partial(TRANSFORMS[transform], f))(*args) for f in (rewritten(fn), fn)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("case", [cases.layer_norm, cases.group_norm])
def test_a_vmap_of_any_length_is_exported(case):
    fn, (p, x) = model(case), arguments()
    mapped = jax.jit(jax.vmap(functools.partial(rewritten(fn, device=HOPPER), p)))
    like = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *x.shape), "float32")
    exported = jax.export.export(mapped, platforms=["cpu", "cuda"])(like)
    assert_close(exported.call(two(x)), jax.vmap(functools.partial(fn, p))(two(x)))


def test_a_loop_saves_a_result_once_for_all_its_readers():
    p, x = arguments()

    def saved(readers):
        fn = rewritten(model(cases.rms_norm, readers))
        run = lambda p, xs: jax.lax.map(lambda x: fn(p, x)[0], xs)  # noqa: E731
        pullback = jax.eval_shape(lambda: jax.vjp(run, p, two(x))[1])
        return sum(y.shape == (2, *x.shape) for y in jax.tree.leaves(pullback))

    assert saved(3) == saved(1)


def per_row_factor(p, x, h):
    return jax.nn.gelu(h + p["bias"]) * jnp.sort(x.sum(-1, keepdims=True), 1), ()


def all_gathers(step, *args):
    return len(re.findall(r"all-gather\S*\(", step.lower(*args).compile().as_text()))


@pytest.mark.parametrize(
    ("case", "kind", "columns"),
    [
        *(
            (case, kind, None)
            for case in (cases.layer_norm, cases.batch_norm, cases.conditioned_group_norm)
            for kind in ("Auto", "Explicit")
        ),
        (cases.learned_scalars, "Auto", None),
        (cases.batch_norm, "Auto", "model"),
        (cases.instance_norm, "Auto", "model"),
        (cases.swish, "Auto", "model"),
        (per_row_factor, "Auto", "model"),
    ],
)
def test_meshes(in_xla, case, kind, columns):
    def fn(p, x, h):
        y, others = case(p, x, h)
        return y, others, y @ p["in"] * 0

    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (AxisType[kind],) * 2, devices=jax.devices("cpu")
    )
    p, x = arguments((4, 9, 64))
    expected = with_gradients(fn)(p, x, 2 * x[::-1])
    with jax.set_mesh(mesh):
        args = (
            jax.device_put(p, jax.P()),
            *jax.device_put((x, 2 * x[::-1]), jax.P("data", None, columns)),
        )
        new, old = (with_gradients(rewritten(fn, level="OD", rewrites=r)) for r in (BOTH, False))
        assert len(rewritten(fn).explain(*args).rewrites) == 1
        assert max(errors(new(*args), expected)) < 1e-4
        assert all_gathers(new, *args) <= all_gathers(old, *args)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("check_vma", [False, True])
@pytest.mark.parametrize("case", [cases.layer_norm, cases.dropout, cases.group_norm, cases.gelu])
def test_shard_map(in_xla, case, check_vma, inside):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    mapped = functools.partial(jax.shard_map, mesh=mesh, check_vma=check_vma, **specs)
    fn, args = model(case, 2), arguments()
    wrap = functools.partial(rewritten, require="norm" if case in NORMS else "activation")
    new = wrap(mapped(fn)) if inside else mapped(wrap(fn))
    assert_close(with_gradients(new)(*args), with_gradients(mapped(fn))(*args))


def test_the_reports_name_the_fused_op():
    fn, (p, x) = rewritten(model(cases.rms_norm)), arguments()
    assert "norm" in str(amptool.collect_operator_stats(fn)(p, x))
    p["scale"][3] = np.inf
    assert "norm" in str(amptool.check_numerics(fn)(p, x))


@pytest.mark.usefixtures("in_xla")
def test_a_rounding_whose_error_is_measured_is_kept():
    def low_part(p, x, h):
        y = cases.rms(h, p["scale"])
        return 256 * (y - y.astype("bfloat16").astype("float32")), ()

    def run(p, x):
        return low_part(p, x, x)[0] @ p["in"]

    wrapped, args = amptool.autocast(run, rewrites="norm", device=HOPPER), arguments((2, 64, 64))
    assert [r.name for r in wrapped.explain(*args).rewrites] == ["norm"]
    assert max(errors(wrapped(*args), run(*args))) < 0.05
