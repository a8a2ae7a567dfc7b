"""`Decoder`: the forward pass of Llama, Mistral, Qwen2 and Qwen3 on the CPU, using nq's layers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from nq.arrays.dequantization import to_float32
from nq.core.devices import get_cpu_backend
from nq.core.validation import FLOAT_DTYPE_NAMES, check_integer
from nq.layers.embedding import Embedding
from nq.layers.linear import Linear
from nq.models.architectures.hyperparameters import Hyperparameters
from nq.models.conversion.model_loader import ModelSource, open_model
from nq.models.graph.block import Block
from nq.models.inference.kv_cache import Cache


@functools.cache
def raise_malloc_thresholds() -> None:
    """Make glibc reuse each block's temporary arrays, once per process.

    Freeing a memory-mapped allocation of at most 32 MiB raises glibc's mmap threshold to its size,
    and the trim threshold to twice that (see M_MMAP_THRESHOLD in mallopt(3)). With the defaults,
    the temporaries are returned to the system and faulted in again for every block. The array's
    pages are never touched. Unlike `mallopt`, this leaves thresholds that the user set unchanged.
    """
    np.empty(31 << 20, np.uint8)


def check_finite_logits(logits: np.ndarray) -> np.ndarray:
    """Return `logits`, or raise ValueError if any is NaN or infinite."""
    if not np.isfinite(logits).all():
        raise ValueError("the model's logits are not finite: its weights are corrupt or too large")
    return logits


class Decoder:
    """A causal language model, from anything that `open_model` accepts.

    The constructor validates the metadata and every tensor's shape, and raises ValueError for a
    model that nq cannot run. Tensors are read when first needed. Threads may share a decoder.
    `weights` holds the model's tensors and metadata.
    """

    def __init__(self, model: ModelSource) -> None:
        raise_malloc_thresholds()
        self.weights = open_model(model)
        self.hyperparameters = Hyperparameters(self.weights.metadata)
        self._sources = self.weights.get_sources()
        embedding = self._sources.get("token_embd.weight")
        self.vocabulary_size = embedding.shape[0] if embedding and embedding.shape else 0
        self._check_tensors()
        self.head_name = "output" if "output.weight" in self._sources else "token_embd"
        self._embedding = Embedding(self._open_tensor("token_embd.weight"))
        self.final_norm_weight = self._load_vector("output_norm")
        if "rope_freqs.weight" in self._sources:  # Llama 3's RoPE scaling
            self.hyperparameters.rope_frequencies /= self._load_vector("rope_freqs")

    def __call__(
        self, tokens: Any, cache: Cache | None = None, *, slots: Any = None, last: bool = False
    ) -> np.ndarray:
        """Return float32 logits (sequences, tokens, vocabulary) for `tokens` (sequences, tokens).

        With `cache`, each sequence continues the one in its entry of `slots`, by default 0, 1, ...
        With `last`, only the last position's logits are computed, as (sequences, vocabulary).
        """
        x = self.embed(tokens)
        cache = Cache(self, len(x)) if cache is None else cache
        with cache.extend_slots(self, slots, *x.shape[:2]) as (positions, block_caches):
            for block, kv_cache in zip(self._cached_blocks, block_caches, strict=True):
                x = block.forward(x, positions, kv_cache)
            x = self.apply_final_norm(x[:, -1] if last else x)
            return check_finite_logits(self._cached_head(x))

    def embed(self, tokens: Any) -> np.ndarray:
        """Return the float32 embeddings (sequences, tokens, hidden_size) of the ids `tokens`."""
        if (tokens := np.asarray(tokens)).ndim != 2 or not tokens.size:
            raise ValueError(f"tokens must be (sequences, tokens), not {tokens.shape}")
        return np.ascontiguousarray(self._embedding(tokens))

    def apply_final_norm(self, x: np.ndarray) -> np.ndarray:
        """Normalize the last block's hidden states `x`, giving the input of `head()`."""
        x, hyperparameters = np.ascontiguousarray(x, np.float32), self.hyperparameters
        if x.shape[-1] != hyperparameters.hidden_size:
            raise ValueError(f"states must be (..., {hyperparameters.hidden_size}), not {x.shape}")
        epsilon = hyperparameters.rms_norm_epsilon
        return get_cpu_backend().apply_rms_norm(x, self.final_norm_weight, epsilon)

    def block(self, index: int) -> Block:
        """Load transformer block `index` from the model's tensors. The result is not cached."""
        name = f"blk.{check_integer(index, 'index', 0, self.hyperparameters.block_count - 1)}"
        parts = {
            part: (self._load_linear if len(shape) == 2 else self._load_vector)(f"{name}.{part}")
            for part, shape in self.hyperparameters.block_shapes.items()
        }
        return Block(name, self.hyperparameters, parts)

    def head(self) -> Linear:
        """Load the output layer, which computes the logits. The result is not cached."""
        weight = self._open_tensor(f"{self.head_name}.weight")
        return Linear(weight, self._open_tensor("output.bias"))

    @functools.cached_property
    def _cached_head(self) -> Linear:
        """A tied head shares the embedding's weight, because opening it again may convert it."""
        if self.head_name != "token_embd":
            return self.head()
        return Linear(self._embedding.weight, self._open_tensor("output.bias"))

    @functools.cached_property
    def _cached_blocks(self) -> list[Block]:
        indices = range(self.hyperparameters.block_count)
        return [self.block(index).fuse_linears() for index in indices]

    def walk(
        self,
        batches: Sequence[Any],
        visit: Callable[[Block, list[np.ndarray]], AbstractContextManager[Any]] | None = None,
        advance: Callable[[int], None] | None = None,
    ) -> Iterator[np.ndarray]:
        """Run `batches` of token ids block by block, and yield each batch's input to `head()`.

        Only one block's weights are loaded at a time. Each block runs on all batches inside
        `with visit(block, states)`, where `states` lists its inputs. `advance` is called with a
        batch's token count after each block has processed that batch.
        """
        states = [self.embed(batch) for batch in batches]
        for block_index in range(self.hyperparameters.block_count):
            block = self.block(block_index)
            with visit(block, states) if visit else nullcontext():
                for batch_index, x in enumerate(states):
                    states[batch_index] = block(x)
                    if advance:
                        advance(x.size // self.hyperparameters.hidden_size)
            del block
        while states:
            yield self.apply_final_norm(states.pop(0))

    def _check_tensors(self) -> None:
        """Raise ValueError for a missing or unexpected tensor, or a wrong shape or dtype."""
        hyperparameters = self.hyperparameters
        required: dict[str, tuple[int, ...]] = {
            "token_embd.weight": (self.vocabulary_size, hyperparameters.hidden_size),
            "output_norm.weight": (hyperparameters.hidden_size,),
        }
        optional = {
            "output.weight": required["token_embd.weight"],
            "output.bias": (self.vocabulary_size,),
            "rope_freqs.weight": hyperparameters.rope_frequencies.shape,
        }
        for index in range(min(hyperparameters.block_count, len(self._sources))):
            for part, shape in hyperparameters.block_shapes.items():
                required[f"blk.{index}.{part}.weight"] = shape
                optional |= {f"blk.{index}.{part}.bias": shape[:1]} if len(shape) == 2 else {}
        for name, source in self._sources.items():
            if (expected := required.pop(name, optional.get(name))) is None:
                raise ValueError(f"cannot run a model that has the tensor {name!r}")
            if source.shape != expected:
                raise ValueError(f"{name!r} has shape {source.shape}, not {expected}")
            if isinstance(dtype := source.tensor_type, str) and dtype not in FLOAT_DTYPE_NAMES:
                raise ValueError(f"cannot run a model whose {name!r} is {dtype}")
        if required:
            raise ValueError(f"the model lacks the tensor {next(iter(required))!r}")

    def _open_tensor(self, name: str) -> Any:
        """Open `name`, or return None. `weights[name]` would cache a matmul's interleaved copy."""
        return self._sources[name].open() if name in self._sources else None

    def _load_vector(self, name: str) -> np.ndarray:
        return to_float32(self._open_tensor(f"{name}.weight")).copy()

    def _load_linear(self, name: str) -> Linear:
        return Linear(self._open_tensor(f"{name}.weight"), self._open_tensor(f"{name}.bias"))
