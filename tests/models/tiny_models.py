"""Builders of tiny random models: GGUF files, Hugging Face checkpoints, and their tokenizers.

Nothing here uses nq's conversion or decoder, so the results can serve as expected values for both.
`compute_reference_logits` is transformers' forward pass, in float64.
"""

import io
import json
from collections import Counter
from functools import cache
from itertools import count, pairwise

import numpy as np

import nq
from tests.support import generate_normal

WORDS = "the a of then there other That I'M it's we'll HTTPServer 7 42 12345 naïve 中文 😀 = (x)"
SEPARATORS = [" "] * 8 + ["", ".\n/", "\n", "\n\n", "   ", "\t", " " * 7]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL_TOKEN_TYPES = {
    "<unk>": 2, "<s>": 3, "</s>": 3, "<|im_start|>": 3, "<|im_end|>": 3, "<think>": 4,
}  # fmt: skip
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
VOCABULARY_SIZE = 512  # a checkpoint's embedding rows, more than its token count, as in Qwen
CHECKPOINT_NAMES = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head",
    "blk": "model.layers", "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    **{f"attn_{x}": f"self_attn.{x[0]}_proj" for x in ("q", "k", "v", "output")},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}  # fmt: skip


def generate_text(word_count, seed=0):
    """Return random `WORDS`, separated by varied whitespace and punctuation."""
    rng = np.random.default_rng(seed)
    separators = rng.choice(SEPARATORS, word_count)
    words = rng.choice(WORDS.split(), word_count)
    return "".join(word + separator for word, separator in zip(words, separators, strict=True))


def _train_merges(text, merge_count=200):
    """Train BPE across word boundaries too, so that a wrong pre-tokenizer changes the tokens."""
    pieces, merges = list(text), {}
    for _ in range(merge_count):
        pairs = Counter(pairwise(pieces))
        left, right = max(pairs, key=lambda pair: pairs[pair] * ("".join(pair) not in merges))
        merges[left + right] = f"{left} {right}"
        joined = "\0".join(["", *pieces, ""]).replace(f"\0{left}\0{right}\0", f"\0{left}{right}\0")
        pieces = joined.split("\0")[1:-1]
    return merges


def _build_vocabulary(pre_tokenizer):
    """Return GGUF metadata for byte-level BPE, or for SentencePiece if `pre_tokenizer` is None."""
    text = generate_text(600)
    if pre_tokenizer:
        escapes = count(256)
        alphabet = [
            chr(b if chr(b).isprintable() and b != 32 else next(escapes)) for b in range(256)
        ]
        merges = _train_merges(alphabet[b] for b in text.encode())
        types = SPECIAL_TOKEN_TYPES | dict.fromkeys([*alphabet, *merges, "HTTPServer"], 1)
        keys = {"model": "gpt2", "pre": pre_tokenizer, "merges": list(merges.values())}
    else:
        text = "".join(c for c in text.replace(" ", "▁") if c not in "😀\n\t")
        pieces = [*_train_merges(text), *sorted(set(text))]
        byte_types = {f"<0x{b:02X}>": 6 for b in range(256)}
        types = SPECIAL_TOKEN_TYPES | byte_types | dict.fromkeys(pieces, 1)
        keys = {"model": "llama", "scores": -np.arange(len(types), dtype=np.float32)}
    keys |= {"tokens": list(types), "token_type": list(types.values())}
    keys |= {"bos_token_id": 1, "eos_token_id": 2}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


VOCABULARIES = {name: _build_vocabulary(name) for name in (None, "smollm")}


def _generate_weights(
    architecture, head_counts, head_size, hidden_size, intermediate_size, vocabulary_size,
    block_count, tied, biased, seed=0,
):  # fmt: skip
    """Return tensors by GGUF name, large enough that RoPE and head order affect the logits."""
    query_size, key_size = (head_count * head_size for head_count in head_counts)
    linears = {
        "attn_q": (query_size, hidden_size),
        "attn_k": (key_size, hidden_size),
        "attn_v": (key_size, hidden_size),
        "attn_output": (hidden_size, query_size),
        "ffn_down": (hidden_size, intermediate_size),
        "ffn_gate": (intermediate_size, hidden_size),
        "ffn_up": (intermediate_size, hidden_size),
    }
    parts = {f"{name}.weight": shape for name, shape in linears.items()}
    parts |= {"attn_norm.weight": (hidden_size,), "ffn_norm.weight": (hidden_size,)}
    if architecture == "qwen3":
        parts |= {"attn_q_norm.weight": (head_size,), "attn_k_norm.weight": (head_size,)}
    biased = biased or list(linears)[:3] * (architecture == "qwen2")
    parts |= {f"{name}.bias": shape[:1] for name, shape in linears.items() if name in biased}
    embedding_shape = vocabulary_size, hidden_size
    shapes = {"token_embd.weight": embedding_shape, "output_norm.weight": (hidden_size,)}
    shapes |= {} if tied else {"output.weight": embedding_shape}
    for index in range(block_count):
        shapes |= {f"blk.{index}.{part}": shape for part, shape in parts.items()}
    tensors = {}
    for tensor_seed, (name, shape) in enumerate(shapes.items(), seed):
        scale = shape[1] ** -0.5 if shape[1:] else 0.3
        tensors[name] = generate_normal(*shape, seed=tensor_seed, scale=scale) + ("norm" in name)
    return tensors


def build_gguf_model(
    architecture="llama", head_counts=(4, 2), head_size=16, pre_tokenizer="smollm", *,
    hidden_size=None, block_count=2, tied=False, biased=(), seed=0, settings=None, tensors=None,
):  # fmt: skip
    """Return the tensors and the metadata of a GGUF model.

    `head_counts` is (query heads, key-value heads). `biased` names the layers that get a bias.
    `settings` overrides metadata keys below the architecture's prefix, and `tensors` tensors.
    """
    hidden_size = hidden_size or head_counts[0] * head_size
    vocabulary = VOCABULARIES[pre_tokenizer]
    weights = _generate_weights(
        architecture, head_counts, head_size, hidden_size, 2 * hidden_size,
        len(vocabulary["tokenizer.ggml.tokens"]), block_count, tied, biased, seed,
    )  # fmt: skip
    settings = {
        "block_count": block_count,
        "context_length": 1024,
        "embedding_length": hidden_size,
        "feed_forward_length": 2 * hidden_size,
        "attention.head_count": head_counts[0],
        "attention.head_count_kv": head_counts[1],
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1000.0,
    } | (settings or {})
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    metadata |= {"general.architecture": architecture, "tokenizer.chat_template": CHAT_TEMPLATE}
    return weights | (tensors or {}), metadata | vocabulary


def save_gguf_model(path, format=None, **options):
    """Save `build_gguf_model(**options)` with matrices in `format`, omitting None tensors."""
    tensors, metadata = build_gguf_model(**options)
    if format:
        tensors = {k: nq.quantize(v, format) if v.ndim == 2 else v for k, v in tensors.items()}
    nq.save(path, {k: v for k, v in tensors.items() if v is not None}, metadata)
    return path


def build_added_token(index, text, special=True):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": text, "special": special, **flags}


def build_bpe_json(steps=None, **model):
    """Return a tokenizer.json whose pre-tokenizer has `steps`, by default SmolLM's."""
    tokens, merges = (VOCABULARIES["smollm"][f"tokenizer.ggml.{k}"] for k in ("tokens", "merges"))
    steps = steps or [
        {"type": "Digits", "individual_digits": True},
        BYTE_LEVEL | {"use_regex": True},
    ]
    added = [build_added_token(i, text, text != "<think>") for i, text in enumerate(tokens[:6])]
    return {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": dict(zip(tokens, count())), "merges": merges, **model},
    }


@cache
def train_sentencepiece_model(prefixed=True):
    """Return the bytes of a tokenizer.model that is trained with Llama 2's settings."""
    import sentencepiece

    lines = generate_text(2000).splitlines()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=(out := io.BytesIO()),
        model_type="bpe", vocab_size=400, byte_fallback=True, normalization_rule_name="identity",
        remove_extra_whitespaces=False, add_dummy_prefix=prefixed, minloglevel=2,
    )  # fmt: skip
    return out.getvalue()


def list_merges(pieces):
    splits = ([text[:index], text[index:]] for text in pieces for index in range(1, len(text)))
    return [pair for pair in splits if all(part in pieces for part in pair)]


def build_sentencepiece_json(prefixed=True):
    """Return the tokenizer.json that transformers saves for `train_sentencepiece_model`."""
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_proto=train_sentencepiece_model(prefixed))
    pieces = {model.id_to_piece(i): i for i in range(len(model))}
    merges = list_merges(pieces)
    template = [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]
    return {
        "added_tokens": [build_added_token(i, model.id_to_piece(i)) for i in range(3)],
        "pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "first" if prefixed else "never"},
        "post_processor": {"type": "TemplateProcessing", "single": template},
        "model": {"type": "BPE", "vocab": pieces, "merges": merges, "byte_fallback": True},
    }


def build_checkpoint(family="llama", head_counts=(4, 2), hidden_size=64, **settings):
    """Return the config and the tensors of a checkpoint. `settings` overrides config.json keys."""
    config = {
        "model_type": family,
        "architectures": [f"{family.title()}ForCausalLM"],
        "hidden_size": hidden_size,
        "intermediate_size": 2 * hidden_size,
        "num_hidden_layers": 2,
        "num_attention_heads": head_counts[0],
        "num_key_value_heads": head_counts[1],
        "vocab_size": VOCABULARY_SIZE,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000,
        "tie_word_embeddings": False,
        **({"head_dim": 32} if family == "qwen3" else {}),
    } | settings
    weights = _generate_weights(
        family, head_counts, config.get("head_dim", hidden_size // head_counts[0]), hidden_size,
        config["intermediate_size"], VOCABULARY_SIZE, config["num_hidden_layers"],
        tied=config["tie_word_embeddings"],
        biased=config.get("attention_bias") and ["attn_q", "attn_k", "attn_v", "attn_output"],
    )  # fmt: skip
    return config, {
        ".".join(CHECKPOINT_NAMES.get(part, part) for part in name.split(".")): weight
        for name, weight in weights.items()
    }


def write_checkpoint(directory, config, tensors, tokenizer=None, **tokenizer_config):
    """Write a checkpoint. `tokenizer` is a tokenizer.json's dict, or a tokenizer.model's bytes."""
    directory.mkdir(parents=True, exist_ok=True)
    tokenizer_config = {
        "bos_token": "<s>",
        "eos_token": {"content": "</s>"},
        "chat_template": CHAT_TEMPLATE,
    } | tokenizer_config
    files = {"config.json": config, "tokenizer_config.json": tokenizer_config}
    if isinstance(tokenizer, bytes):
        (directory / "tokenizer.model").write_bytes(tokenizer)
    else:
        files["tokenizer.json"] = tokenizer or build_bpe_json()
    for name, contents in files.items():
        (directory / name).write_text(json.dumps(contents, indent=1))
    if tensors:
        nq.save(directory / "model.safetensors", tensors)
    return directory


def save_checkpoint(directory, *arguments, **settings):
    """Write `build_checkpoint(*arguments, **settings)` to `directory`, with a BPE tokenizer."""
    return write_checkpoint(directory, *build_checkpoint(*arguments, **settings))


def _compute_rope_angles(config, head_size, token_count):
    """Return the angles (token_count, head_size), and the factor on their sines and cosines."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base, factor = rope.get("rope_theta", config["rope_theta"]), rope.get("factor", 1)
    frequencies, attention_factor = base ** -(np.arange(0, head_size, 2) / head_size), 1
    original_length = rope.get("original_max_position_embeddings")
    match rope.get("rope_type", rope.get("type")):
        case "linear":
            frequencies /= factor
        case "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            smooth = ((original_length * frequencies / (2 * np.pi) - low) / (high - low)).clip(0, 1)
            frequencies = (1 - smooth) * frequencies / factor + smooth * frequencies
        case "yarn":
            periods = original_length / (np.array([32, 1]) * 2 * np.pi)
            low, high = head_size * np.log(periods) / (2 * np.log(base))
            low, high = max(np.floor(low), 0), min(np.ceil(high), head_size - 1)
            ramp = ((np.arange(head_size // 2) - low) / (high - low)).clip(0, 1)
            frequencies = frequencies * (1 - ramp + ramp / factor)
            attention_factor = 1 + 0.1 * np.log(factor)
    return np.tile(np.outer(np.arange(token_count), frequencies), 2), attention_factor


def compute_reference_logits(config, tensors, tokens):
    """Return a checkpoint's float64 logits (tokens, vocabulary), as transformers defines them."""
    tensors = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
    head_count, token_count = config["num_attention_heads"], len(tokens)
    head_size = config.get("head_dim", config["hidden_size"] // head_count)
    angles, attention_factor = _compute_rope_angles(config, head_size, token_count)

    def apply_norm(x, name):
        rms = np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"])
        return x / rms * tensors[f"{name}.weight"] if f"{name}.weight" in tensors else x

    def apply_linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def project_heads(x, name):
        x = apply_linear(x, f"{name}_proj").reshape(token_count, -1, head_size).swapaxes(0, 1)
        return apply_norm(x, f"{name}_norm").repeat(head_count // len(x), 0)

    def apply_rope(x):
        first, second = np.split(x, 2, -1)
        rotated = np.concatenate([-second, first], -1)
        return attention_factor * (x * np.cos(angles) + rotated * np.sin(angles))

    x = tensors["model.embed_tokens.weight"][tokens]
    for index in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{index}"
        y = apply_norm(x, f"{prefix}.input_layernorm")
        q, k, v = (project_heads(y, f"{prefix}.self_attn.{part}") for part in "qkv")
        scores = np.tril(np.exp(apply_rope(q) @ apply_rope(k).swapaxes(1, 2) / np.sqrt(head_size)))
        attended = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1)
        x = x + apply_linear(attended.reshape(token_count, -1), f"{prefix}.self_attn.o_proj")
        y = apply_norm(x, f"{prefix}.post_attention_layernorm")
        gate, up = (apply_linear(y, f"{prefix}.mlp.{part}_proj") for part in ("gate", "up"))
        x = x + apply_linear(gate / (1 + np.exp(-gate)) * up, f"{prefix}.mlp.down_proj")
    head = "lm_head" if "lm_head.weight" in tensors else "model.embed_tokens"
    return apply_linear(apply_norm(x, "model.norm"), head)
