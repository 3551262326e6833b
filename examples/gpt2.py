"""GPT-2 in plain float32 Flax, read from and written to Hugging Face's format."""

import dataclasses
import json
import pathlib
import shutil
from typing import Any

import flax.linen as nn
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.flax
import tokenizers
from flax import traverse_util

CONFIG, TOKENIZER, WEIGHTS = FILES = "config.json", "tokenizer.json", "model.safetensors"
# The options of GPT-2 that this model does not have, with the values that it assumes.
ASSUMED = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Block(nn.Module):
    heads: int
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, width = x.shape
        h = nn.LayerNorm(self.epsilon, name="ln_1")(x)
        qkv = nn.Dense(3 * width, name="attn.c_attn")(h).reshape(batch, length, 3 * self.heads, -1)
        h = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), is_causal=True)
        x = x + nn.Dense(width, name="attn.c_proj")(h.reshape(x.shape))
        h = nn.Dense(4 * width, name="mlp.c_fc")(nn.LayerNorm(self.epsilon, name="ln_2")(x))
        return x + nn.Dense(width, name="mlp.c_proj")(nn.gelu(h))


class GPT2(nn.Module):
    """The fields and layers have the names that the checkpoint gives them."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_layer: int
    n_head: int
    layer_norm_epsilon: float

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        words = nn.Embed(self.vocab_size, self.n_embd, name="wte")
        positions = nn.Embed(self.n_positions, self.n_embd, name="wpe")
        x = words(tokens) + positions(np.arange(tokens.shape[1]))
        for i in range(self.n_layer):
            x = Block(self.n_head, self.layer_norm_epsilon, name=f"h.{i}")(x)
        return words.attend(nn.LayerNorm(self.layer_norm_epsilon, name="ln_f")(x))

    @nn.nowrap
    def loss(self, params: Any, tokens: jax.Array) -> jax.Array:
        """The mean cross-entropy of each token, given those before it."""
        logits = self.apply({"params": params}, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A folder with the three `FILES`."""

    folder: pathlib.Path

    @classmethod
    def find(cls, name: str) -> "Checkpoint":
        """The folder `name`, or else the model of that name on the Hugging Face Hub."""
        folder = pathlib.Path(name).expanduser()
        if not folder.is_dir():
            try:
                paths = [huggingface_hub.hf_hub_download(name, file) for file in FILES]
            except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
                cause = str(error).strip().partition("\n")[0]
                raise ValueError(f"{name!r} is no folder, and the Hub says: {cause}") from error
            folder = pathlib.Path(paths[0]).parent
        if lacking := [file for file in FILES if not (folder / file).is_file()]:
            raise ValueError(f"{folder} has no {lacking[0]}. It needs {', '.join(FILES)}.")
        return cls(folder)

    def tokenizer(self) -> tokenizers.CompiledTokenizer:
        return tokenizers.Tokenizer.from_file(str(self.folder / TOKENIZER)).compile()

    def model(self) -> GPT2:
        config = json.loads((self.folder / CONFIG).read_bytes())
        for key, value in {"model_type": "gpt2", **ASSUMED}.items():
            if config.get(key, value) != value:
                raise ValueError(
                    f"{CONFIG} has {key}={config[key]!r}; only {value!r} is supported."
                )
        sizes = [f.name for f in dataclasses.fields(GPT2) if f.name not in ("parent", "name")]
        if lacking := [key for key in sizes if key not in config]:
            raise ValueError(f"{CONFIG} has no {lacking[0]!r}, which a GPT-2 model needs.")
        return GPT2(**{key: config[key] for key in sizes})

    def params(self) -> Any:
        stored = safetensors.flax.load_file(self.folder / WEIGHTS)
        stored = {name.removeprefix("transformer."): x for name, x in stored.items()}
        shapes = jax.eval_shape(self.model().init, jax.random.key(0), np.zeros((1, 1), int))

        def read(path: tuple[str, ...], like: Any) -> jax.Array:
            name = _stored_name(path)
            if name not in stored or stored[name].shape != like.shape:
                raise ValueError(
                    f"{WEIGHTS} has no {name} of shape {like.shape}, as {CONFIG} says."
                )
            return stored[name].astype("float32")

        return traverse_util.path_aware_map(read, shapes["params"])

    def save_as(self, folder: pathlib.Path, params: Any) -> None:
        """Writes this checkpoint with other parameters."""
        for file in (CONFIG, TOKENIZER):
            shutil.copyfile(self.folder / file, folder / file)
        flat = traverse_util.flatten_dict(params)
        tensors = {f"transformer.{_stored_name(path)}": x for path, x in flat.items()}
        safetensors.flax.save_file(tensors, folder / WEIGHTS, {"format": "pt"})


def _stored_name(path: tuple[str, ...]) -> str:
    return ".".join([*path[:-1], "bias" if path[-1] == "bias" else "weight"])
