"""The row kernel: interpreted and lowered on a CPU, and run on a GPU."""

import jax
import jax.numpy as jnp
import loss_cases
import numpy as np
import pytest
import row_cases
from helpers import eps
from jax.sharding import AxisType
from row_cases import ACTIVATIONS, NORMS, arguments, errors, model, with_gradients

import amptool
from amptool.compat import HAS_MOSAIC_KERNELS
from amptool.kernels.cross_entropy import on_hopper

pytestmark = pytest.mark.skipif(not HAS_MOSAIC_KERNELS, reason="needs jax 0.11.2")
HOPPER = amptool.Device("hopper", platform="cuda", compute_capability=9.0)
LOSS = "linear_cross_entropy"
BF16 = eps("bfloat16")


def name_of(case):
    return "norm" if case in NORMS else "activation"


def wrap(fn, name, level="O2", **options):
    return amptool.autocast(fn, level, device=HOPPER, require=name, **options)


def check(case, shape, level="O2", dtype="bfloat16", readers=3):
    """Each result and gradient is as close to float32's as it is without the kernel."""
    fn, args = model(case, readers), arguments(shape)
    expected = with_gradients(fn)(*args)
    found = with_gradients(wrap(fn, name_of(case), level, dtype=dtype))(*args)
    plain = with_gradients(amptool.autocast(fn, level, dtype, rewrites=False))(*args)
    pairs = zip(errors(found, expected), errors(plain, expected), strict=True)
    for (ours, theirs), x in zip(pairs, jax.tree.leaves(expected), strict=True):
        # One number's rounding error is a matter of luck. The float32 test covers those.
        assert ours <= max(1.25 * theirs, eps(dtype)) or not x.shape


@pytest.mark.parametrize("case", NORMS + ACTIVATIONS)
def test_spellings(on_gpu, case):
    check(case, (3, 701, 768) if on_gpu else (2, 17, 64))


@pytest.mark.parametrize(
    ("case", "shape", "level", "dtype"),
    [
        (row_cases.layer_norm, (1, 5, 1024), "OD", "bfloat16"),
        (row_cases.rms_norm, (1, 3, 2304), "O1", "float16"),
        (row_cases.gelu, (1, 37, 100), "OD", "float16"),
        (row_cases.batch_norm, (7, 19, 24), "O1", "bfloat16"),
        (row_cases.post_norm, (1, 19, 80), "O2", "bfloat16"),
    ],
)
def test_sizes_levels_and_dtypes(on_gpu, case, shape, level, dtype):
    check(case, (shape[0], shape[1] * (331 if on_gpu else 1), shape[2]), level, dtype, readers=1)


@pytest.mark.parametrize("case", NORMS + ACTIVATIONS)
def test_lowered(case):
    traced = with_gradients(wrap(model(case, 3), name_of(case))).trace(*arguments((2, 99, 768)))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    launches = {"batch_norm": 4, "batch_norm_with_swish": 4}
    launches |= {"batch_norm_with_shortcut": 6, "folded_batch_norm": 6, "applied_by_group": 6}
    launches |= dict.fromkeys(["group_norm", "instance_norm", "groups_of_one"], 4)
    launches |= {"conditioned_group_norm": 4}
    assert text.count("custom_call @mosaic_gpu") == launches.get(case.__name__, 2)


@pytest.mark.parametrize(("examples", "launches"), [(0, 0), (3, 2), (2**16, 0)])
def test_lowered_for_an_ensemble(examples, launches):
    wrapped = amptool.autocast(row_cases.rms, device=HOPPER, rewrites="norm")
    args = (jax.ShapeDtypeStruct((examples, *shape), "float32") for shape in [(64, 64), (64,)])
    text = with_gradients(jax.vmap(wrapped)).trace(*args).lower(lowering_platforms=("cuda",))
    assert text.as_text().count("custom_call @mosaic_gpu") == launches


def test_lowered_where_a_devices_part_is_too_narrow():
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        x = jax.ShapeDtypeStruct((256, 12), "float32", sharding=jax.P(None, "model"))
        norm = wrap(lambda x: jax.nn.standardize(x, 0), "norm")
        assert jax.jit(norm).trace(x).lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize("case", [row_cases.rms_norm, row_cases.batch_norm, row_cases.swiglu])
def test_lowered_with_x64(case):
    with jax.enable_x64():
        traced = with_gradients(wrap(model(case), name_of(case))).trace(*arguments((2, 99, 768)))
        assert "@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("case", NORMS + ACTIVATIONS)
def test_float32_arrays_keep_float32_accuracy(on_gpu, case):
    def fn(p, x, h):
        y, others = case(p, x, h)
        return y, others, y @ p["in"] * 0

    p, x = arguments((2, 500 if on_gpu else 17, 64))
    args = p, x, 3 * x[::-1]
    found = with_gradients(wrap(fn, name_of(case), "OD"))(*args)
    assert max(errors(found, with_gradients(fn)(*args))) < 2e-5


def test_a_nan_stays_in_its_row(on_gpu):
    p, x = arguments()
    x[1, 8, 3], x[0, 0] = np.nan, 0
    (y,), _ = wrap(model(row_cases.layer_norm), "norm")(p, x)
    assert np.argwhere(~np.isfinite(y).all(-1)).tolist() == [[1, 8]]


def extremes(h, w, p, y):
    logits = h @ w + p["bias"]
    loss = jnp.mean(loss_cases.ce(logits, y) + logits.max(-1) - logits.min(-1))
    return loss, logits.argmax(-1) & 1 == 0, logits.argmin(-1) & 1 == 0


@pytest.mark.parametrize("loss", [*loss_cases.SUMS, *loss_cases.OTHERS, extremes])
def test_each_loss_is_read(on_gpu, monkeypatch, loss):
    if loss is loss_cases.in_a_scan and not on_gpu:
        pytest.skip("a checkpoint refuses the interpreter's effects")
    monkeypatch.setattr(on_hopper, "WIDEST_TILE", 0)
    args, wrapped = loss_cases.arguments(), wrap(loss, LOSS)
    kernel = "xla" if loss is loss_cases.largest else "mosaic"  # The kernel has no remainder.
    assert {r.kernel for r in wrapped.explain(*args).rewrites} == {kernel}
    found, expected = (jax.jit(loss_cases.gradients(f))(*args) for f in (wrapped, loss))
    loss_cases.assert_close(found, expected)


def wide_loss(h, w, p, y):
    logits = 30 * jnp.tanh((h @ w + p["bias"]) / 30)
    smoothed = loss_cases.ce(logits, y) - 0.1 * jax.nn.log_softmax(logits).mean(-1)
    return smoothed.mean(), logits.argmax(-1)


@pytest.mark.parametrize("words", [8200, 9216, 18_001])
@pytest.mark.parametrize("loss", [loss_cases.plain, wide_loss])
def test_wide_rows(on_gpu, monkeypatch, loss, words):
    monkeypatch.setattr(on_hopper, "FEWEST_ROWS", 1)
    h, w, p, y = loss_cases.arguments(batch=1, time=1301 if on_gpu else 2, words=words)
    args = jnp.round(h), w, p, y.at[0, :2].set(jnp.array([0, words - 1]))  # The logits are exact.
    found, expected = (jax.jit(loss_cases.gradients(f))(*args) for f in (wrap(loss, LOSS), loss))
    loss_cases.assert_close(found[0], expected[0], 1e-5)
    loss_cases.assert_close(found[1], expected[1])


def test_infinite_logits_mean_what_they_meant(on_gpu):
    def loss(h, w, bias, y):
        return loss_cases.ce(h @ w + bias, y)

    h, w, _, y = loss_cases.arguments(batch=1, time=4, words=8256)
    bias = np.zeros((1, 4, 8256), np.float32)
    bias[0, 0, :5000], bias[0, 1, 7], bias[0, 2, 8255], bias[0, 3] = (
        -np.inf,
        np.inf,
        np.nan,
        -np.inf,
    )
    args = jnp.round(h), w, bias, jnp.full_like(y, 6000)
    np.testing.assert_allclose(wrap(loss, LOSS)(*args), loss(*args), rtol=1e-5)


def test_the_loss_is_lowered_with_no_pass_of_xlas_over_the_logits():
    args = loss_cases.arguments(batch=4, time=1024, features=64, words=50_257)
    wrapped = amptool.autocast(loss_cases.plain, device=HOPPER)
    text = jax.jit(jax.grad(wrapped)).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    assert "output_operand_alias<" in text
    assert "x50304xbf16>" in text
    assert "2048x50304xf32>" not in text
