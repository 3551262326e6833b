"""A loss in the epilogue of its matmul: interpreted and lowered on a CPU, and run on a GPU."""

import jax
import jax.numpy as jnp
import loss_cases as cases
import numpy as np
import pytest
from helpers import array, error
from loss_cases import assert_close, ce, gradients

import amptool
from amptool.compat import HAS_MOSAIC_KERNELS
from amptool.kernels.cross_entropy import on_hopper

pytestmark = pytest.mark.skipif(not HAS_MOSAIC_KERNELS, reason="needs jax 0.11.2")
HOPPER = amptool.Device("hopper", platform="cuda", compute_capability=9.0)


def wrap(loss, **options):
    return amptool.autocast(loss, "O2", device=HOPPER, require="linear_cross_entropy", **options)


@pytest.fixture
def arguments(on_gpu, monkeypatch):
    """Those of `loss_cases`, in sizes that the kernel takes. The row kernel must not run."""
    sizes = (8, 501, 192, 9001) if on_gpu else (8, 32, 64, 300)
    for name, size in zip("BTDV", sizes, strict=True):
        monkeypatch.setattr(cases, name, size)
    monkeypatch.setattr(on_hopper, "WIDEST_TILE", 0)
    monkeypatch.delattr(on_hopper, "Stages")
    return cases.arguments(0, *sizes)


def of_the_matmul(loss):
    """The outputs and the matmul's two gradients. A bias's would need the row kernel."""
    return jax.jit(lambda *args: gradients(lambda h, w, _, y: loss(h, w, *args[2:]))(*args))


def by_a_mask(h, w, p, y):
    is_word = (p["bias"] > -1).at[y].set(True)
    return ce(3 * jnp.tanh(jnp.where(is_word, h @ w, -1e9) / 3) / jnp.exp(p["bias"] / 9), y).mean()


def by_row_temperature(h, w, p, y):
    return ce((h @ w) / (1 + p["weights"][..., None]), y).mean()


def some_rows_without_softmax(h, w, p, y):
    logits = h @ w
    return jnp.mean((y % 2) * jax.nn.logsumexp(logits, -1) - cases.picked(logits, y))


LOSSES = [
    *(cases.plain, cases.take_along_axis, cases.arange, cases.vmapped, cases.inner_product),
    *(cases.tied_and_shifted, cases.masked, cases.masked_words, cases.capped, cases.z_loss),
    *(cases.per_token, cases.preference, cases.with_stopped_metrics, cases.one_hot),
    *(by_a_mask, by_row_temperature, some_rows_without_softmax),
]


@pytest.mark.parametrize("loss", LOSSES)
def test_spellings(arguments, loss):
    found, expected = (of_the_matmul(fn)(*arguments) for fn in (wrap(loss), loss))
    assert_close(found[0], expected[0], 1e-5)
    assert_close(found[1], expected[1])


def test_other_operands_get_their_gradients(arguments):
    def loss(h, w, p, y):
        logits = h @ w
        is_kept = logits > p["bias"] - p["scale"]  # These two have a gradient of zero.
        return jnp.mean(ce(jnp.where(is_kept, logits, -5), y) * p["weights"])

    assert_close(*(jax.jit(gradients(fn))(*arguments) for fn in (wrap(loss), loss)))


def in_float64(h, w, y):
    """Each token's loss, and the gradient of their sum for its hidden state."""
    h, w = np.float64(h), np.float64(w)
    logp = h @ w - np.logaddexp.reduce(h @ w, -1, keepdims=True)
    losses = -np.take_along_axis(logp, y[..., None], -1)[..., 0]
    return losses, np.exp(logp) @ w.T - w.T[y]


@pytest.mark.parametrize("spread", [1 / 8, 1, 256])
def test_each_token_is_right_however_far_off_its_label_is(arguments, spread):
    """From 65 on, a token's loss is beyond the first guess at its row's maximum."""
    h, w, _, y = map(jax.device_get, arguments)
    h = h * spread
    y = np.where(np.arange(y.shape[1]) % 2, y, (h @ w).argmax(-1))
    loss = wrap(lambda h: (ce(h @ w, y).sum(), jax.lax.stop_gradient(ce(h @ w, y))))
    slopes, losses = jax.jit(jax.grad(loss, has_aux=True))(h)
    expected, expected_slopes = in_float64(h, w, y)
    assert (expected.max() > 65) == (spread > 1)
    np.testing.assert_allclose(losses, expected, rtol=1e-5, atol=2e-5 * spread)
    # A token whose loss is small has a gradient as small, with no noise from the others.
    misses = np.linalg.norm(slopes - expected_slopes, axis=-1)
    limits = np.minimum(expected, 1) * cases.BF16 + 1e-6
    assert np.all(misses < limits * np.linalg.norm(w, axis=0).max())


@pytest.mark.parametrize("scale", [2.0**-50, 2.0**50])
def test_any_scale_of_the_loss(arguments, scale):
    def slopes(loss):
        return jax.jit(jax.grad(lambda *xs: scale * loss(*xs, *arguments[2:]).sum(), (0, 1)))

    found, expected = (slopes(f)(*arguments[:2]) for f in (wrap(cases.per_token), cases.per_token))
    assert error(found, expected) < cases.BF16


@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_labels_out_of_range_mean_what_they_meant(arguments, mode):
    def loss(h, w, p, y):
        return jnp.nansum(cases.picked(jax.nn.log_softmax(h @ w), y, mode=mode))

    h, w, p, y = arguments
    args = h, w, p, y.at[0, :4].set(array([-1, -100_000, cases.V, cases.V + 5], "int32"))
    assert_close(*(of_the_matmul(fn)(*args) for fn in (wrap(loss), loss)))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_number_that_is_not_finite_means_what_it_meant(arguments, value):
    def loss(h, w, bias, y):
        return ce(h @ w + bias, y)

    h, w, p, y = arguments
    for args in (
        (h, w, p["bias"].at[y[0, 0]].set(value), y),
        (h.at[1, 2, 3].set(value), w, p["bias"], y),
    ):
        np.testing.assert_allclose(jax.jit(wrap(loss))(*args), loss(*args), rtol=1e-5)


@pytest.mark.parametrize(
    ("loss", "dtype", "in_epilogue"),
    [
        (cases.plain, "bfloat16", True),
        (cases.one_hot, "bfloat16", True),
        (cases.with_accuracy, "bfloat16", False),
        (cases.capped, "bfloat16", False),  # For the gradient of its bias.
        (cases.plain, "float16", False),
    ],
)
def test_lowered(loss, dtype, in_epilogue):
    args = jax.eval_shape(lambda: cases.arguments(batch=4, time=1024, features=64, words=50_257))
    traced = jax.jit(gradients(wrap(loss, dtype=dtype))).trace(*args)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("matmul_with_epilogue" in text, "row_kernel" in text) == (in_epilogue, not in_epilogue)
