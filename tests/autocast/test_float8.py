"""Float8 matmuls, planned for Hopper and run here, against NumPy's own rounding."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import error, every_level, lowered_products, rand
from jax import lax

import amptool
from amptool.transforms.planning.products import float8
from benchmarks.decoders import jax_model, workloads
from examples import float8 as example

HOPPER = amptool.Device("hopper", platform="cuda", compute_capability=9.0)
E4M3, E5M2, BF16 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.bfloat16
X, W, G = rand(0, 64, 32), rand(1, 32, 48), rand(2, 64, 48)
# Far below the 4% that float8 itself adds, and above a flipped bfloat16 digit here and there.
SAME = 3e-3
each_scaling = pytest.mark.parametrize("scaling", ["tensor", "row"])


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(float8, "SMALLEST_SIDE", 0)


small = pytest.mark.usefixtures("any_size")


def in_float8(fn, scaling=True, level="O2", **options):
    return amptool.autocast(fn, level, float8=scaling, device=HOPPER, **options)


def rounded(x, dtype, axis):
    x = np.asarray(x, np.float64)
    largest = np.abs(x).max(axis, keepdims=True) / float(jnp.finfo(dtype).max)
    scale = 2.0 ** np.frexp(largest)[1]
    return (x / scale).astype(dtype).astype(np.float64) * scale


def by_numpy(scaling, x, w, g):
    """The product, and the gradients of `x` and `w`."""

    def matmul(a, b, dtype=E4M3):
        if scaling == "row":
            return rounded(a, E4M3, 1) @ rounded(b, E4M3, 0)
        return rounded(a, dtype, None) @ rounded(b, E4M3, None)

    g = np.asarray(g).astype(BF16)
    return matmul(x, w), matmul(g, w.T, E5M2), matmul(g.T, x, E5M2).T


def both_passes(fn):
    def run(x, w, g):
        y, backward = jax.vjp(fn, x, w)
        return y, *backward(g)

    return jax.jit(run)


def assert_same(actual, expected):
    assert max(map(error, actual, expected)) < SAME


def with_own_vjp():
    matmul = jax.custom_vjp(lambda x, w: x @ w)
    matmul.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, r[0].T @ g))
    return matmul


def with_own_jvp():
    matmul = jax.custom_jvp(lambda x, w: x @ w)
    matmul.defjvp(lambda p, t: (p[0] @ p[1], t[0] @ p[1] + p[0] @ t[1]))
    return matmul


def by_heads(x, w):
    y = jnp.einsum("btd,dhe->hbte", x.reshape(4, 16, 32), w.reshape(32, 3, 16))
    return y.transpose(1, 2, 0, 3).reshape(64, 48)


SPELLINGS = {
    "matmul": jnp.matmul,
    "transposed": lambda x, w: (w.T @ x.T).T,
    "einsum": by_heads,
    "stored transposed": lambda x, w: x @ lax.optimization_barrier(w.T).T,
    "two summed axes": lambda x, w: jnp.tensordot(x.reshape(64, 4, 8), w.reshape(4, 8, 48)),
    "vmap": jax.vmap(jnp.matmul, (0, None)),
    "jit": jax.jit(jnp.matmul),
    "checkpoint": jax.checkpoint(jnp.matmul),
    "scan": lambda x, w: lax.map(lambda w: x @ w, w[None])[0],
    "cond": lambda x, w: lax.cond(x[0, 0] < 9, jnp.matmul, lambda x, w: 0 * G, x, w),
    "custom_jvp": with_own_jvp(),
    "custom_vjp": with_own_vjp(),
}


@small
@each_scaling
@pytest.mark.parametrize("name", SPELLINGS)
def test_all_three_matmuls_round_as_numpy_does(name, scaling):
    run = both_passes(in_float8(SPELLINGS[name], scaling))
    assert_same(run(X, W, G), by_numpy(scaling, X, W, G))
    assert all(x.startswith("f8") or x == "mixed" for x in lowered_products(run, X, W, G))


@small
@each_scaling
@pytest.mark.parametrize("name", ["matmul", "checkpoint", "scan"])
def test_a_backward_pass_inside_the_function_does_too(name, scaling):
    run = jax.jit(in_float8(both_passes(SPELLINGS[name]), scaling))
    g = G.astype(BF16).astype("float32")
    assert_same(run(X, W, g), by_numpy(scaling, X, W, g))


@small
@every_level
def test_without_jit_and_at_every_level(level):
    y, backward = jax.vjp(in_float8(jnp.matmul, level=level), X, W)
    dx, dw = backward(G)
    assert_same((y, dx, dw), by_numpy("tensor", X, W, G))
    assert error(dw, by_numpy("tensor", X, W, G)[2]) < 1e-4  # It was never 16-bit.


@small
@each_scaling
@pytest.mark.parametrize(("a", "b"), [(1e-25, 1e25), (1e30, 1e-3), (1e-12, 1e-12)])
def test_any_magnitude_and_zero_rows(scaling, a, b):
    x, w = (X * a).at[3].set(0), (W * b).at[:, 5].set(0)
    assert_same(both_passes(in_float8(jnp.matmul, scaling))(x, w, G), by_numpy(scaling, x, w, G))


@small
@each_scaling
def test_all_zeros_give_zeros(scaling):
    for result in both_passes(in_float8(jnp.matmul, scaling))(0 * X, W, 0 * G):
        np.testing.assert_array_equal(result, 0)


@small
@each_scaling
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_nonfinite_number_stays_so_and_spoils_only_its_row(scaling, bad):
    run = both_passes(in_float8(jnp.matmul, scaling))
    y, dx, dw = run(X.at[3, 0].set(bad), W, G.at[7, 1].set(bad))
    np.testing.assert_array_equal(np.isfinite(y).any(1), np.arange(64) != 3)
    np.testing.assert_array_equal(np.isfinite(dx).any(1), np.arange(64) != 7)
    assert not np.isfinite(dw[:, 1]).any()


@small
def test_float16_operands_may_be_out_of_range_and_an_overflow_shows():
    run = both_passes(in_float8(jnp.matmul, dtype="float16"))
    assert error(run(X * 2**20, W / 2**20, G)[0], by_numpy("tensor", X, W, G)[0]) < SAME
    assert not np.isfinite(run(X, W, G * 2**20)[2]).all()


@small
def test_a_float32_activation_is_rounded_to_bfloat16_first():
    exactly = amptool.full_precision(lambda x: jnp.matmul(x, jnp.eye(32), precision="highest"))
    wrapped = in_float8(lambda x, w: jnp.tanh(exactly(x) @ w / 8) @ w.T)
    # Just over a tie in float8, and on it in bfloat16.
    x = jnp.full_like(X, 1.0625 + 2**-12)
    np.testing.assert_array_equal(wrapped(x, W), wrapped(jnp.ones_like(X), W))
    assert error(wrapped(x + 2**-7, W), wrapped(x, W)) > 0.01


def projections(x, ws):
    return [jnp.tanh(x @ w) for w in ws]


@small
@each_scaling
def test_one_float8_copy_of_an_input_is_saved(scaling):
    wrapped = in_float8(lambda xs, ws: lax.map(lambda x: projections(x, ws), xs), scaling)
    saved = jax.eval_shape(lambda *args: jax.vjp(wrapped, *args)[1], X[None], [W, W, W])
    assert [x.dtype for x in jax.tree.leaves(saved) if x.size == X.size] == [E4M3]


@small
@each_scaling
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_vmap_is_a_loop_over_examples(scaling, axes):
    fn = in_float8(jnp.matmul, scaling)
    stacks = [jnp.stack([a, a[::-1] * 1e-4]) for a in (X, W)]
    args = [a if axis is None else s for a, s, axis in zip((X, W), stacks, axes, strict=True)]
    mapped = jax.vmap(both_passes(fn), (*axes, None))(*args, G)
    pairs = [
        [a if axis is None else a[i] for a, axis in zip(args, axes, strict=True)] for i in (0, 1)
    ]
    for i, pair in enumerate(pairs):
        assert_same([y[i] for y in mapped], by_numpy(scaling, *pair, G))

    actual, expected = (
        both_passes(jax.vmap(f, axes))(*args, jnp.stack([G, G])) for f in (fn, jnp.matmul)
    )
    assert max(map(error, actual, expected)) < 0.08


@small
@each_scaling
def test_forward_mode(scaling):
    actual, expected = (
        jax.jit(jax.jacfwd(lambda s, f=f: f(X * s[0], W * s[1])))(jnp.ones(2))
        for f in (in_float8(jnp.matmul, scaling), jnp.matmul)
    )
    assert error(actual, expected) < 0.08


@small
@pytest.mark.parametrize("name", ["matmul", "checkpoint", "scan", "custom_jvp"])
@pytest.mark.parametrize("first", [jax.grad, jax.jacfwd])
def test_a_second_derivative_is_refused(name, first):
    fn = in_float8(lambda x, w: SPELLINGS[name](x, w).sum())
    with pytest.raises(TypeError, match=r"no second derivative.*float8=False"):
        jax.eval_shape(jax.grad(lambda w: jax.jit(first(fn))(X, w).sum()), W)


@small
def test_a_transpose_is_refused():
    with pytest.raises(TypeError, match=r"no transpose.*jax\.vjp"):
        jax.linear_transpose(lambda x: in_float8(jnp.matmul)(x, W), X)(G)


def cpu_mesh(kind, **sizes):
    kinds = (jax.sharding.AxisType[kind],) * len(sizes)
    return jax.make_mesh((*sizes.values(),), (*sizes,), kinds, devices=jax.devices("cpu"))


@small
@each_scaling
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("specs", [("d", None), ("d", "m"), (None, "m")], ids=str)
def test_a_mesh_changes_no_scale(scaling, kind, specs):
    x = X * jnp.arange(1, 65)[:, None] ** 3
    with jax.set_mesh(cpu_mesh(kind, d=2, m=2)):
        places = jax.P(specs[0], None), jax.P(None, specs[1]), jax.P(*specs)
        args = jax.device_put((x, W, G), places)
        actual, plain = (
            both_passes(f)(*args) for f in (in_float8(jnp.matmul, scaling), jnp.matmul)
        )
    assert list(map(jax.typeof, actual)) == list(map(jax.typeof, plain))
    assert_same(actual, by_numpy(scaling, x, W, G))


@small
@each_scaling
@pytest.mark.parametrize("inside", [True, False])
def test_shard_map(scaling, inside):
    def mapped(fn):
        return jax.shard_map(fn, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d"))

    fn = (
        in_float8(mapped(jnp.matmul), scaling) if inside else mapped(in_float8(jnp.matmul, scaling))
    )
    with jax.set_mesh(cpu_mesh("Auto", d=2)):
        actual = both_passes(fn)(*jax.device_put((X, W, G), jax.P()))
    ys, dxs, dws = zip(*(by_numpy(scaling, X[s], W, G[s]) for s in np.s_[:32, 32:]), strict=True)
    assert_same(actual, (np.concatenate(ys), np.concatenate(dxs), sum(dws)))


@small
@each_scaling
def test_cuda_gets_float8_operands_and_one_is_always_e4m3(scaling):
    traced = both_passes(in_float8(by_heads, scaling)).trace(X, W, G)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    pairs = re.findall(r"dot_general.*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", text)
    gradient = "f8E5M2" if scaling == "tensor" else "f8E4M3FN"
    assert sorted(map(sorted, pairs)) == [["f8E4M3FN"] * 2, *[["f8E4M3FN", gradient]] * 2]


def reasons(wrapped, *args):
    return [d.reason for d in wrapped.explain(*args).decisions if d.flops]


def decoder_plan(name, **options):
    c = workloads.CONFIGS[name]
    weights = {n: jax.ShapeDtypeStruct(s, "float32") for n, s in workloads.shapes(c).items()}
    wrapped = in_float8(jax_model.loss_of(c), **options)
    return c, wrapped.explain(weights, workloads.batch(c), jax.random.key(0))


def test_a_wide_decoder_gets_float8_in_its_layers_and_a_narrow_one_does_not():
    c, plan = decoder_plan("llama1b")
    layers = c.layers * 2 * c.batch * c.time * c.width * (2 * c.width + 3 * c.hidden)
    assert sum(d.flops for d in plan.decisions if d.dtype == E4M3) == layers
    assert 0.5 < plan.float8_flops < plan.low_precision_flops == 1
    assert "it is the output layer" in " ".join(
        d.reason for d in decoder_plan("llama8b", rewrites=["attention"])[1].decisions
    )
    assert "in float8" in str(plan).splitlines()[0]
    assert decoder_plan("gpt")[1].float8_flops == decoder_plan("packed")[1].float8_flops == 0


def test_narrow_matmuls_gain_where_they_share_an_input():
    x, w = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((8192, 4096), (4096, 1024)))
    shares = [in_float8(projections).explain(x, [w] * n).float8_flops for n in (1, 3)]
    assert shares == [0, 1]


@pytest.mark.skipif(not amptool.compat.HAS_MOSAIC_KERNELS, reason="needs jax 0.11.2")
@pytest.mark.parametrize(("name", "has_kernel"), [("llama8b", False), ("packed", True)])
def test_a_gate_before_a_float8_matmul_is_left_to_xla(name, has_kernel):
    assert ("activation" in {r.name for r in decoder_plan(name)[1].rewrites}) == has_kernel


def mlp(x, up, down):
    return x + jnp.tanh(x @ up) @ down


def logits(p, x, block=mlp):
    return block(block(x, *p[:2]), *p[:2]) @ p[2]


def likelihood(p, x, block=mlp):
    return jax.nn.log_softmax(logits(p, x, block))[:, 0]


PARAMS = W / 8, rand(3, 48, 32) / 8, rand(4, 32, 40)


def product_dtypes(fn):
    """The dtypes of the matmuls as large as the layers', and of those as large as the head's."""
    decisions = in_float8(fn).explain(PARAMS, X).decisions
    return [{d.dtype for d in decisions if d.flops == 2 * X.size * n} for n in (48, 40)]


@small
@pytest.mark.parametrize(
    "fn",
    [
        jax.grad(lambda p, x: likelihood(p, x, jax.checkpoint(mlp)).sum()),
        jax.grad(lambda p, x: jax.checkpoint(likelihood)(p, x).sum()),
        lambda p, x: likelihood(p, x) @ x[:, 0],
        lambda p, x: [g.T @ g for g in jax.grad(lambda p: likelihood(p, x).sum())(p)],
    ],
    ids=["recomputed layers", "recomputed head", "weighted loss", "preconditioner"],
)
def test_the_output_layer_is_the_last_of_the_forward_pass(fn):
    assert product_dtypes(fn) == [{jnp.dtype(E4M3)}, {jnp.dtype(BF16)}]


def distilled(p, x):
    teacher = jax.nn.softmax(lax.stop_gradient(logits(p, x[::-1])))
    return optax.softmax_cross_entropy(logits(p, x), teacher).mean()


def with_adapted_head(p, x):
    h = mlp(x, *p[:2])
    scores = h @ p[2] + h @ p[0][:, :8] @ p[2][:8]
    return -jax.nn.log_softmax(scores)[jnp.arange(64), jnp.arange(64) % 40].mean()


def discounted(p, x):
    losses = jax.nn.logsumexp(logits(p, x), -1).reshape(8, 8)
    return (losses @ 0.9 ** jnp.arange(8)).mean()


@small
@pytest.mark.parametrize("rewrites", [False, "linear_cross_entropy"])
@pytest.mark.parametrize("fn", [distilled, with_adapted_head, discounted])
def test_logits_are_not_in_float8_whatever_follows_them(fn, rewrites):
    plan = in_float8(fn, rewrites=rewrites).explain(PARAMS, X)
    layers, heads = (
        {d.dtype for d in plan.decisions if d.flops == 2 * X.size * n} for n in (48, 40)
    )
    assert (layers, heads, len(plan.rewrites)) == (
        {jnp.dtype(E4M3)},
        {jnp.dtype(BF16)},
        bool(rewrites),
    )


@small
@pytest.mark.parametrize(("block", "layers"), [(mlp, 4 * 3), (jax.checkpoint(mlp), 4 * 3 + 2)])
def test_an_output_layer_of_the_others_size_holds_back_only_its_own_gradients(block, layers):
    step = jax.grad(lambda p, x: likelihood(p, x, block).sum(), (0, 1))
    decisions = in_float8(step).explain((*PARAMS[:2], -PARAMS[0]), X).decisions
    dtypes = [d.dtype for d in decisions if d.primitive == "dot_general"]
    assert (dtypes.count(E4M3), dtypes.count(BF16)) == (layers, 3)


@small
@pytest.mark.filterwarnings("ignore:autocast left the")
def test_a_risky_matmul_says_why_it_is_not_in_float8():
    def penalty(p, x):
        return jnp.sum(jax.grad(lambda x: likelihood(p, x).sum())(x) ** 2)

    found = reasons(in_float8(penalty), PARAMS, X)
    assert found[0].startswith("not in float8, as the loss is made of its derivative")


@small
@each_scaling
def test_a_checkpoint_can_save_the_product(scaling):
    def products(policy):
        fn = jax.checkpoint(lambda x, w: jnp.tanh(x @ w), policy=policy)
        run = both_passes(in_float8(fn, scaling))
        return run.lower(X, W, G).as_text().count("stablehlo.dot_general")

    assert (products(None), products(jax.checkpoint_policies.dots_saveable)) == (4, 3)


@small
def test_each_matmul_has_its_reason():
    def fn(x, w, experts):
        h = jnp.tanh(x @ w)
        with jax.named_scope("kept"):
            h = h @ w.T
        h = amptool.full_precision(jnp.matmul)(h, w) @ w.T
        h = jnp.sin(h @ w) @ w.T
        h = jnp.tanh(h @ h.T) @ x
        h = jnp.einsum("etd,edf->etf", h.reshape(2, 32, 32), experts)
        return jnp.einsum("ted,edf->etf", h.reshape(32, 2, 32), experts) @ w

    wrapped = in_float8(fn, full_precision_scopes="kept")
    found = reasons(wrapped, X, W, rand(3, 2, 32, 32))
    expected = "^in float8", "scope", "full_precision", "^in float8", "angle", "^in float8"
    expected += "two activations", "^in float8", "^in float8", "batch axes", "output layer"
    assert all(map(re.search, expected, found)) and len(found) == len(expected), found


@small
def test_batched_matmuls_need_a_stack_of_weights():
    def fn(x, places, experts, head):
        routed = jnp.einsum("bts,btd->bsd", jax.nn.one_hot(places, 32), jnp.tanh(x) @ head)
        return (x @ x.mT + routed @ experts[1].astype("float32")) @ head

    args = rand(0, 2, 32, 32), jnp.zeros((2, 32), int), rand(1, 3, 2, 32, 32), rand(2, 32, 32)
    found = ["no stack of weights" in reason for reason in reasons(in_float8(fn), *args)]
    assert found == [False, True, True, False, False]


@small
@each_scaling
def test_no_examples_give_no_gradient(scaling):
    mapped = jax.vmap(in_float8(jnp.matmul, scaling), (0, None))
    assert not jax.grad(lambda w: mapped(X[None][:0], w).sum())(W).any()


@pytest.mark.parametrize(
    "device", ["cpu", "tpu", amptool.Device("ampere", platform="cuda", compute_capability=8.0)]
)
@small
def test_a_device_without_float8_stays_16_bit_and_warns_once(device):
    wrapped = amptool.autocast(jnp.matmul, float8=True, device=device)
    with pytest.warns(UserWarning, match="no float8 matmuls") as caught:
        assert wrapped.explain(X, W).float8_flops == 0
        np.testing.assert_array_equal(
            wrapped(X, W), amptool.autocast(jnp.matmul, device=device)(X, W)
        )
    assert len(caught) == 1


@pytest.mark.parametrize("dtype", ["float8", " FP8", "e4m3", "float8_e5m2", E4M3, jnp.dtype(E5M2)])
def test_float8_as_a_dtype_points_to_the_option(dtype):
    with pytest.raises(ValueError, match="pass float8=True"):
        amptool.autocast(jnp.matmul, dtype=dtype)


@small
def test_the_option_is_read_as_typed_and_survives_a_pickle():
    wrapped = pickle.loads(pickle.dumps(in_float8(_matmul, " Row ")))
    assert reasons(wrapped, X, W) == ["in float8, with a scale for each row"]
    with pytest.raises(ValueError, match=r"'tensor', 'row', got 'block'.*True or False"):
        in_float8(jnp.matmul, "block")


def _matmul(x, w):
    return x @ w


def test_an_override_wins_over_the_size():
    def asking(precision):
        name = {"scope": "", "primitive": "dot_general", "weight_shape": None, "occurrence": 0}
        return [name | {"precision": precision}]

    assert in_float8(_matmul, overrides=asking("float8")).explain(X, W).float8_flops == 1
    without_float8 = in_float8(_matmul, False, overrides=asking("float8"))
    with pytest.warns(UserWarning, match="need float8=True"):
        assert without_float8.explain(X, W).float8_flops == 0


@small
def test_the_reports_show_float8():
    def loss(w, x):
        return (x @ w * G).sum()

    wrapped, x = in_float8(loss), X.at[0, 0].set(1e6)
    stats = amptool.collect_operator_stats(jax.grad(wrapped, (0, 1)))(W, x)
    assert stats["dot_general"].float8 == 3
    assert "float8" in str(stats)
    report = amptool.check_numerics(jax.grad(wrapped))(W, x)
    assert max(op.underflow for op in report.ops if op.dtype == E4M3) > 0.99
    assert "float8_e4m3fn" in str(report)
    scales = [
        amptool.check_numerics(jax.grad(f))(W, X).gradients.loss_scale for f in (wrapped, loss)
    ]
    assert scales[0] == scales[1]
    worst = amptool.compare_accuracy(wrapped)(W, X).ops[0]
    assert worst.dtype == E4M3
    assert worst.error == pytest.approx(error(by_numpy("tensor", X, W, G)[0], X @ W), rel=0.02)


@small
@pytest.mark.parametrize("wrap", [in_float8, lambda fn: amptool.autocast(jax.jit(in_float8(fn)))])
def test_a_function_that_takes_a_gradient_is_compared_by_its_outputs(wrap):
    wrapped = wrap(jax.grad(lambda w, x: jnp.tanh(x @ w / 8).sum()))
    report = amptool.compare_accuracy(wrapped, tolerance=0.5)(W, X)
    assert "no second derivative" in str(report)
    assert not report.gradients and report.error < 0.1


@small
def test_tune_takes_a_layer_with_an_outlier_out_of_float8():
    def fn(x, first, second):
        return x[:, 1:] @ first, x @ second

    args = X.at[:, 0].set(1e6), W[1:], W.at[0].set(0)
    tuning = amptool.tune(in_float8(fn), tolerance=0.1)(*args)
    assert [(row["occurrence"], row["precision"]) for row in tuning.rows()] == [(1, "16-bit")]
    assert 0.4 < in_float8(fn, overrides=tuning.overrides).explain(*args).float8_flops < 0.6
    assert tuning.float8_flops == 31 / 63
    assert "49.2% in float8" in " ".join(str(tuning).split())


@small
@each_scaling
def test_a_module_trains_in_float16_with_micro_batches(scaling):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(32, 64, rngs=rngs), nnx.gelu, nnx.Linear(64, 48, rngs=rngs)
    graph, params = nnx.split(nnx.Sequential(*layers))
    optimizer = amptool.with_loss_scale(optax.adam(1e-2))

    def loss(params, x, y):
        return optax.l2_loss(nnx.merge(graph, params)(x), y).mean()

    wrapped = in_float8(loss, scaling, dtype="float16")

    def step(carry, _):
        params, state = carry

        def scaled(params, batch):
            return amptool.scale_loss(wrapped(params, *batch), state)

        _, grads = amptool.accumulate_gradients(scaled, 2)(params, (X, X @ W))
        updates, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    (trained, _), _ = lax.scan(step, (params, optimizer.init(params)), length=100)
    assert wrapped.explain(params, X, G).float8_flops > 0.3
    assert loss(trained, X, X @ W) < loss(params, X, X @ W) / 20


def test_the_example_trains_in_both_precisions(monkeypatch, tmp_path):
    sizes = [
        "--width",
        "64",
        "--layers",
        "1",
        "--batch",
        "4",
        "--length",
        "16",
        "--steps",
        "30",
        "--rate",
        "1e-2",
    ]
    with pytest.raises(SystemExit, match="No matmul runs in float8"):
        example.main(sizes)
    monkeypatch.setattr(float8, "SMALLEST_SIDE", 0)
    saved = str(tmp_path / "curves.json")
    curves = example.main([*sizes, "--save", saved])
    assert example.main(["--load", saved, "--plot", str(tmp_path / "curves.png")]) == curves
    assert all(curve[30] < 0.8 * curve[3] for curve in curves.values())
    assert (tmp_path / "curves.png").exists()
