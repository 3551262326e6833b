"""Activations in the epilogues of matmuls: interpreted and lowered on a CPU, and run on a GPU."""

import functools
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import row_cases
from helpers import eps
from jax.sharding import AxisType
from row_cases import errors, two, with_gradients

import amptool
from amptool.compat import HAS_MOSAIC_KERNELS
from amptool.kernels import formula
from amptool.kernels.epilogue import activation
from amptool.kernels.rows import stages

pytestmark = pytest.mark.skipif(not HAS_MOSAIC_KERNELS, reason="needs jax 0.11.2")
HOPPER = amptool.Device("hopper", platform="cuda", compute_capability=9.0)


def gelu(p, x):
    return jax.nn.gelu(x @ p["up"] + p["bias"]) @ p["down"]


def exact_gelu(p, x):
    return jax.nn.gelu(x @ p["up"], approximate=False) @ p["down"] + x


def swiglu(p, x):
    return (jax.nn.silu(x @ p["gate"]) * (x @ p["up"])) @ p["down"]


def geglu_with_biases(p, x):
    gate, up = x @ p["gate"] + p["bias"], x @ p["up"] + p["bias"][::-1]
    return (jax.nn.gelu(gate) * up) @ p["down"]


def transposed(p, x):
    y = jax.nn.silu(jnp.einsum("btd,hd->bth", x, p["down"]) + p["bias"])
    return jnp.einsum("bth,dh->btd", y, p["up"])


def by_token(p, x):
    """As Equinox has it."""
    return jax.vmap(jax.vmap(lambda x: p["down"].T @ jax.nn.gelu(p["up"].T @ x + p["bias"])))(x)


def frozen(p, x):
    """Only the bias has a gradient."""
    return gelu(jax.lax.stop_gradient(p) | {"bias": p["bias"]}, jax.lax.stop_gradient(x))


def with_a_constant(p, x):
    y = x @ p["up"]
    return (y * jax.nn.sigmoid(jnp.sqrt(3.0) * y)) @ p["down"]


def only_before(p, x):
    y = jax.nn.gelu(x @ p["up"] + p["bias"])
    return jnp.einsum("bth,bhd->btd", y, jnp.stack([p["down"]] * len(x)))


def only_after(p, x):
    y = x @ p["up"]
    return jax.nn.gelu(y + p["bias"]) @ p["down"] + y[..., :1]


# How many matmuls of each function's two passes run in the kernel.
JOINED = dict.fromkeys([gelu, exact_gelu, swiglu, geglu_with_biases, transposed, frozen], 2)
JOINED |= {by_token: 2, with_a_constant: 2, only_before: 1, only_after: 1}


def arguments(rows=(2, 68), depth=64, columns=192):
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    p = {name: normal((depth, columns)) / depth**0.5 for name in ("up", "gate")}
    p |= {"down": normal((columns, depth)) / columns**0.5, "bias": normal(columns) / 2}
    return p, normal((*rows, depth))


def large(rows=(8, 1024), depth=768, columns=3072):
    p, _ = jax.eval_shape(lambda: arguments((1, 1), depth, columns))
    return p, jax.ShapeDtypeStruct((*rows, depth), "float32")


def wrap(fn, level="O2", **options):
    return amptool.autocast(fn, level, device=HOPPER, require="activation", **options)


def launches(fn, *args):
    """How many matmuls with an epilogue a GPU would run, and how many passes of the row kernel."""
    traced = fn.trace(*args)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    calls = [line for line in text.splitlines() if "custom_call @mosaic_gpu" in line]
    joined = sum("matmul_with_epilogue" in call for call in calls)
    return joined, len(calls) - joined


def planned(wrapped, *args):
    return sum("in one kernel with" in d.reason for d in wrapped.explain(*args).decisions)


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(activation, "FEWEST_ELEMENTS", 0)


def check(fn, args, level="O2", dtype="bfloat16"):
    """Each result and gradient is as close to float32's as it is without the kernels."""
    with jax.default_matmul_precision("highest"):
        expected = with_gradients(fn)(*args)
    wrapped = wrap(fn, level, dtype=dtype)
    assert planned(wrapped, *args) == JOINED[fn]
    found = with_gradients(wrapped)(*args)
    plain = with_gradients(amptool.autocast(fn, level, dtype, rewrites=False))(*args)
    for ours, theirs in zip(errors(found, expected), errors(plain, expected), strict=True):
        assert ours <= max(1.1 * theirs, eps(dtype) / 2)


@pytest.mark.parametrize("fn", JOINED)
def test_spellings(on_gpu, any_size, fn):
    check(fn, arguments((8, 1001), 768, 3072) if on_gpu else arguments())


@pytest.mark.parametrize(
    ("fn", "rows", "depth", "columns", "level", "dtype"),
    [
        (gelu, (1, 128), 64, 128, "OD", "float16"),
        (gelu, (3, 88), 448, 320, "O1", "bfloat16"),
        (gelu, (3, 88), 1088, 256, "O2", "bfloat16"),
        (swiglu, (1, 136), 1088, 256, "OD", "bfloat16"),
        (geglu_with_biases, (1, 136), 1088, 448, "O2", "float16"),
    ],
)
def test_sizes_levels_and_dtypes(on_gpu, any_size, fn, rows, depth, columns, level, dtype):
    many = on_gpu and columns > 128
    check(fn, arguments((rows[0] * (67 if many else 1), rows[1]), depth, columns), level, dtype)


def test_with_no_gradient(on_gpu, any_size):
    args = arguments((8, 2047), 256, 1024) if on_gpu else arguments()
    for fn in gelu, swiglu:
        assert max(errors(wrap(fn)(*args), fn(*args))) < eps("bfloat16")


def by_a_ratio(x, sigmoid=jax.nn.sigmoid):
    return x * sigmoid(x) / (sigmoid(x) + sigmoid(x - 1))


def by_a_ratio_of_erfs(x, erf=jax.lax.erf):
    return by_a_ratio(x, lambda x: 1 + erf(x / 8))


def exact_sigmoid(x):
    return 1 / (1 + np.exp(-x))


exact_erf = np.vectorize(math.erf)


@pytest.mark.parametrize(
    ("fn", "exact", "gate_error"),
    [
        (jax.nn.silu, lambda x: x * exact_sigmoid(x), 0),
        (by_a_ratio, lambda x: by_a_ratio(x, exact_sigmoid), 0),
        (by_a_ratio_of_erfs, lambda x: by_a_ratio_of_erfs(x, exact_erf), 0),
        (lambda x: jax.nn.gelu(x, False), lambda x: x * (1 + exact_erf(x / 2**0.5)) / 2, 2.5e-5),
    ],
)
def test_each_number_is_within_the_stated_error(on_gpu, any_size, fn, exact, gate_error):
    x = np.linspace(-21, 21, 128 * 128).astype(jnp.bfloat16).reshape(128, 128)
    wrapped = wrap(lambda x, eye: fn(x @ eye) @ eye)
    args, x = (np.float32(x), np.eye(128, dtype="float32")), np.float64(x)
    assert planned(wrapped, *args) == 2
    limits = eps("bfloat16") * abs(exact(x)) + gate_error * abs(x)
    assert np.all(abs(wrapped(*args) - exact(x)) <= limits)


def test_a_nan_stays_in_its_row(on_gpu, any_size):
    p, x = arguments()
    x[1, 60, 3] = np.nan
    y, (_, dx) = with_gradients(wrap(swiglu))(p, x)
    for z in y, dx:
        assert np.argwhere(~np.isfinite(z).all(-1)).tolist() == [[1, 60]]


@pytest.mark.parametrize("fn", JOINED)
def test_lowered(fn):
    wrapped = amptool.autocast(fn, "O2", device=HOPPER)
    with jax.enable_x64(fn is gelu):
        assert launches(with_gradients(wrapped), *large()) == (JOINED[fn], 2 - JOINED[fn])
    assert planned(wrapped, *large()) == JOINED[fn]


def with_dropout(p, x):
    y = jax.nn.gelu(x @ p["up"])
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, y.shape), y, 0) @ p["down"]


def with_a_scale(p, x):
    return jax.nn.gelu((x @ p["up"]) * p["bias"]) @ p["down"]


def with_two_readers(p, x):
    y = jax.nn.gelu(x @ p["up"])
    return y @ p["down"] + y @ p["gate"].T


def in_full_precision(p, x):
    y = jax.nn.gelu(amptool.full_precision(jnp.matmul)(x, p["up"]))
    return amptool.full_precision(jnp.matmul)(y, p["down"])


SAVES_MATMULS = jax.checkpoint(gelu, policy=jax.checkpoint_policies.dots_saveable)


@pytest.mark.parametrize(
    ("fn", "args", "joined"),
    [
        *((fn, large(), 0) for fn in (with_dropout, with_a_scale, with_two_readers)),
        (in_full_precision, large(), 0),
        (gelu, large(depth=4096), 0),
        (gelu, large(depth=100), 0),
        (gelu, large(columns=3000), 0),
        (gelu, large(rows=(3, 1025)), 0),
        (gelu, large(rows=(1, 512)), 0),
        (SAVES_MATMULS, large(), 1),
    ],
)
def test_the_row_kernel_runs_where_the_epilogue_would_not_gain(fn, args, joined):
    found, passes = launches(with_gradients(wrap(fn)), *args)
    assert planned(wrap(fn), *args) == found == joined
    assert passes


def test_a_result_that_is_both_operands_of_a_matmul_is_stored():
    def gram(p, x):
        y = jax.nn.gelu(x[0] @ p["up"])
        return jnp.einsum("nh,mh->nm", y, y)

    args = large(rows=(1, 2048))
    assert (planned(wrap(gram), *args), launches(with_gradients(wrap(gram)), *args)) == (0, (0, 2))


def test_float8_matmuls_stay_apart():
    def with_a_head(p, x):
        return gelu(p, x) @ p["gate"]

    args = large(depth=2048, columns=8192)
    assert [planned(wrap(with_a_head, float8=on), *args) for on in (False, True)] == [2, 0]


def test_a_matmul_between_two_activations_is_in_one_kernel():
    def deep(p, x):
        return jax.nn.gelu(gelu(p, x)) @ p["gate"]

    args = large(rows=(16, 1024), depth=1024, columns=1024)
    assert planned(wrap(deep), *args) == 3
    assert launches(with_gradients(wrap(deep)), *args) == (3, 1)


def test_equal_layers_are_lowered_once(monkeypatch):
    def layers(p, x):
        return functools.reduce(lambda x, _: gelu(p, x), range(3), x)

    mosaic = pytest.importorskip("amptool.kernels.mosaic")
    monkeypatch.setattr(mosaic, "launch", launch := mock.Mock(wraps=mosaic.launch))
    assert launches(with_gradients(wrap(layers)), *large()) == (6, 0)
    assert launch.call_count == 2


@pytest.fixture
def in_xla(monkeypatch, any_size, on_cpu):
    """Has XLA stand in for both kernels, on each device's part. Lists the products' shapes."""
    seen = []

    def run(job, x, weights, inputs, interpret):
        seen.append((job.shape.rows, job.shape.columns))
        arrays = x @ (weights.T if job.transposed else weights), *inputs
        pairs = zip((job.product, *job.inputs), arrays, strict=True)
        values = {leaf: jnp.atleast_2d(array).astype("float32") for leaf, array in pairs}
        ys = {y: formula.evaluate(y, values, values.get).astype(x.dtype) for y in job.outputs}
        return list(ys.values()), [ys[y.args[0]].sum(0, dtype="float32") for y in job.reductions]

    monkeypatch.setattr("amptool.kernels.epilogue.matmul.run", run)
    monkeypatch.setattr("amptool.kernels.fused._chip_obstacle", lambda *_: None)
    monkeypatch.setattr(stages, "tiling_for", lambda launch: None)
    jax.clear_caches()
    return seen


def assert_close(found, expected):
    assert max(errors(found, expected)) < 2 * eps("bfloat16")


def loss_of(fn):
    return lambda p, x: jnp.sum(jnp.sin(fn(p, x)))


def over_layers(fn):
    return lambda p, x: jax.lax.scan(lambda x, p: (x + fn(p, x), None), x, p)[0]


TRANSFORMS = row_cases.TRANSFORMS | {
    "no jit": lambda f, *args: jax.grad(loss_of(f))(*args),
    "second derivative": lambda f, *args: jax.jvp(jax.grad(loss_of(f)), args, args),
    "scan": lambda f, p, x: with_gradients(over_layers(f))(two(p), x),
    "last weights": lambda f, p, x: jax.grad(lambda w: loss_of(f)(p | {"down": w}, x))(p["down"]),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("fn", [by_token, swiglu])
def test_transformations(in_xla, fn, transform):
    args, wrapped = arguments(), amptool.autocast(fn, "O2", device=HOPPER, rewrites="activation")
    assert planned(wrapped, *args) == 2
    assert_close(*(TRANSFORMS[transform](f, *args) for f in (wrapped, fn)))


@pytest.mark.parametrize("fn", [gelu, swiglu])
def test_a_loop_saves_no_more_than_with_the_row_kernel(monkeypatch, fn):
    def saved():
        p, x = large()
        run = over_layers(wrap(fn))
        pullback = jax.eval_shape(lambda p, x: jax.vjp(run, two(p), x)[1], p, x)
        return sum(y.size * y.dtype.itemsize for y in jax.tree.leaves(pullback) if y.ndim == 4)

    joined = saved()
    monkeypatch.setattr(activation, "DEEPEST", 0)
    assert 0 < joined <= saved()


P = jax.P
ALL = "data", "model"
SPLITS = {  # Those of the tokens, the first weights, the last weights and the result.
    "data": (P(ALL), P(), P(), P(ALL)),
    "fsdp": (P(ALL), P(ALL), P(None, ALL), P(ALL)),
    "fsdp by columns": (P(ALL), P(None, ALL), P(ALL), P(ALL)),
    "fsdp within hosts": (P(ALL), P("data"), P(None, "data"), P(ALL)),
    "tensor": (P("data"), P(None, "model"), P("model"), P("data")),
    "both": (P("data"), P("data", "model"), P("model", "data"), P("data")),
    "sequence": (P("data"), P(None, "model"), P("model"), P("data", "model")),
}


def moved_bytes(step, *args):
    """The elements that each kind of collective gives a device."""
    text, sizes = step.lower(*args).compile().as_text(), {}
    for types, op in re.findall(r"= (.*?) (all-[a-z-]+|collective-permute)\(", text):
        each = (np.prod(eval(f"[{x}]")) for x in re.findall(r"\[([\d,]*)\]", types))
        sizes[op] = sizes.get(op, 0) + sum(each)
    return sizes


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_meshes(in_xla, monkeypatch, kind, split):
    tokens, first, last, result = SPLITS[split]
    hidden = P(*tokens, None, "model" if "model" in first else None)

    def fn(p, x):
        def dense(x, weights, spec):
            return jnp.matmul(x, weights, out_sharding=spec if explicit else None)

        y = jax.nn.silu(dense(x, p["gate"], hidden) + p["bias"]) * dense(x, p["up"], hidden)
        return dense(y, p["down"], result)

    def loss(p, x):
        return jax.value_and_grad(loss_of(wrap(fn)), (0, 1))(p, x)

    explicit, (p, x) = False, arguments((4, 128), 64, 256)
    expected = jax.grad(loss_of(fn), (0, 1))(p, x)
    explicit, types = kind == "Explicit", (AxisType[kind],) * 2
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu"))):
        specs = {
            "gate": first,
            "up": first,
            "down": last,
            "bias": P() if explicit else P(*first[1:]),
        }
        args = jax.device_put((p, x), (specs, tokens))
        step = functools.partial(jax.jit, out_shardings=(P(), (specs, tokens)))
        assert_close(step(loss)(*args)[1], expected)
        assert set(in_xla) == {(256, 128) if "model" in first else (128, 256)}
        new = moved_bytes(step(loss), *args)
        monkeypatch.setattr(activation, "DEEPEST", 0)
        jax.clear_caches()
        old = moved_bytes(step(loss), *args)
    assert all(new[op] <= old.get(op, 0) for op in new), (new, old)


def test_a_devices_part_may_be_too_small_for_the_kernel(in_xla):
    args = arguments((4, 64))
    expected = with_gradients(geglu_with_biases)(*args)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))):
        args = jax.device_put(args, (P(), P("data")))
        reasons = (d.reason for d in wrap(geglu_with_biases).explain(*args).decisions)
        assert sum("if each device's part is large enough" in reason for reason in reasons) == 2
        assert_close(with_gradients(wrap(geglu_with_biases))(*args), expected)
    assert not in_xla


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("check_vma", [False, True])
def test_shard_map(in_xla, check_vma, inside):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
    mapped = functools.partial(jax.shard_map, mesh=mesh, check_vma=check_vma, **specs)
    args = arguments((2, 128))
    new = wrap(mapped(gelu)) if inside else mapped(wrap(gelu))
    assert_close(with_gradients(new)(*args), with_gradients(gelu)(*args))
    assert in_xla == [(128, 192)] * 2


@pytest.mark.parametrize("mode", ["1F1B", "ZBH1"])
def test_a_pipeline(in_xla, mode):
    def mse(y, target):
        return jnp.mean((y - target) ** 2)

    (p, x), fns = arguments((4, 64)), (gelu, swiglu)
    pipeline = amptool.Pipeline(list(map(wrap, fns)), mse, num_micro_batches=2, mode=mode)
    expected = jax.value_and_grad(lambda ps: mse(swiglu(ps[1], gelu(ps[0], x)), x))([p, p])
    assert_close(pipeline.value_and_grad([p, p], x, x), expected)
    assert set(in_xla) == {(128, 192)}


def test_the_users_equations_run_where_no_kernel_can(any_size, on_cpu):
    args, wrapped = arguments(), amptool.autocast(gelu, device=HOPPER, rewrites="activation")
    assert planned(wrapped, *args) == 2
    assert_close(with_gradients(wrapped)(*args), with_gradients(gelu)(*args))
    assert "matmul_activation" in str(amptool.collect_operator_stats(wrapped)(*args))
