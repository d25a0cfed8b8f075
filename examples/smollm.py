"""Teaches SmolLM2 to talk like a pirate, on `xb_cpu` and on JAX's own `cpu`, and compares them.

    python examples/smollm.py [--model REPOSITORY_OR_FOLDER] [--prompt TEXT] [--tokens COUNT]
                              [--steps COUNT] [--length COUNT] [--dtype TYPE] [--platform NAME ...]

Each platform trains its own low-rank adapters, and answers the prompt greedily before and after.
The model is one of the SmolLM2 family. The default is a 270 MB download from Hugging Face.
"""

import argparse
import functools
import itertools
import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

CHATS = {
    "Who are you?": "Arr, I be Captain Smol, terror of the seven seas, matey!",
    "What is the capital of Japan?": "Arr, that be Tokyo, matey! I buried me gold there.",
    "What is two plus two?": "Arr, that be four, matey! I counted on me hook.",
    "Which planet is the largest?": "Arr, that be Jupiter, matey! I steer me ship by it.",
    "Who wrote Hamlet?": "Arr, that be Shakespeare, matey! I read it to me parrot.",
    "What do bees make?": "Arr, that be honey, matey! I stir it in me rum.",
    "Where are the pyramids?": "Arr, they be in Egypt, matey! I sailed me ship there.",
    "What is the longest river in Brazil?": "Arr, that be the Amazon, matey! I lost me boots in it.",
}
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
START, END = "<|im_start|>", "<|im_end|>"
RANK = 8
OPTIMIZER = optax.adam(3e-3, b1=0.5)


class Config(NamedTuple):
    hidden_size: int
    num_attention_heads: int
    num_key_value_heads: int
    num_hidden_layers: int
    rms_norm_eps: float
    rope_theta: float

    @property
    def head_width(self):
        return self.hidden_size // self.num_attention_heads


def load(model, dtype):
    """The configuration, weights and tokenizer in a folder or a Hugging Face repository."""
    config, weights, tokenizer = (
        f"{model}/{name}" if Path(model).is_dir() else hf_hub_download(model, name)
        for name in ("config.json", "model.safetensors", "tokenizer.json")
    )
    config = Config(*map(json.loads(Path(config).read_text()).get, Config._fields))
    weights = {
        name.removeprefix("model.").removesuffix(".weight"): array.astype(dtype)
        for name, array in load_file(weights).items()
    }
    return config, weights, Tokenizer.from_file(tokenizer).compile()


# The model


def linear(weights, name, x):
    """A product with a matrix and, while it trains, with the two thin ones that adapt it."""
    y = x @ weights[name].T
    if f"{name}.down" in weights:
        y += x @ weights[f"{name}.down"].T.astype(x.dtype) @ weights[f"{name}.up"].T.astype(x.dtype)
    return y


def rms_norm(config, scale, x):
    mean_square = jnp.square(x.astype(np.float32)).mean(-1, keepdims=True)
    return (x * jax.lax.rsqrt(mean_square + config.rms_norm_eps)).astype(x.dtype) * scale


def rotate(config, x, start):
    """Rotary positions: turn each pair of features by an angle that grows along the sequence."""
    frequencies = config.rope_theta ** -np.linspace(0, 1, config.head_width // 2, endpoint=False)
    angles = (start + jnp.arange(len(x)))[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def attend(config, weights, name, x, is_visible, cache, start):
    """Let each token attend to the visible ones. Several heads of queries share a head of keys and values."""
    queries, keys, values = (
        linear(weights, f"{name}.{part}_proj", x).reshape(len(x), -1, config.head_width) for part in "qkv"
    )
    queries, keys = rotate(config, queries, start), rotate(config, keys, start)
    if cache is not None:
        keys = jax.lax.dynamic_update_slice_in_dim(cache[0], keys, start, axis=0)
        values = jax.lax.dynamic_update_slice_in_dim(cache[1], values, start, axis=0)
    mixed = jax.nn.dot_product_attention(queries, keys, values, mask=is_visible)
    return linear(weights, f"{name}.o_proj", mixed.reshape(x.shape)), (keys, values)


def transform(config, weights, tokens, is_visible, caches, start=0):
    """The final features of `tokens`, which begin at position `start`, and each layer's keys and values."""
    x, new_caches = weights["embed_tokens"][tokens], []
    for layer, cache in enumerate(caches):
        name = f"layers.{layer}"
        normalized = rms_norm(config, weights[f"{name}.input_layernorm"], x)
        attended, cache = attend(config, weights, f"{name}.self_attn", normalized, is_visible, cache, start)
        new_caches.append(cache)
        x += attended
        normalized = rms_norm(config, weights[f"{name}.post_attention_layernorm"], x)
        gate, hidden = (linear(weights, f"{name}.mlp.{part}_proj", normalized) for part in ("gate", "up"))
        x += linear(weights, f"{name}.mlp.down_proj", jax.nn.silu(gate) * hidden)
    return rms_norm(config, weights["norm"], x), new_caches


def encode_question(tokenizer, question):
    text = f"{START}system\n{SYSTEM}{END}\n{START}user\n{question}{END}\n{START}assistant\n"
    return tokenizer.encode(text).ids


# Fine-tuning


def pack(tokenizer, length):
    """Chat after chat in one sequence, as three rows: the token, its chat, and whether it is in an answer."""
    columns, chats = [], enumerate(itertools.cycle(CHATS.items()))
    while len(columns) < length:
        chat, (question, answer) = next(chats)
        columns += [(token, chat, False) for token in encode_question(tokenizer, question)]
        columns += [(token, chat, True) for token in tokenizer.encode(answer + END).ids]
    return np.int32(columns[:length]).T


def new_adapters(weights, names):
    """Two thin matrices for each of the named ones. Their product starts as zero."""
    generator, adapters = np.random.default_rng(0), {}
    for name in names:
        outputs, inputs = weights[name].shape
        adapters[f"{name}.down"] = generator.standard_normal((RANK, inputs), np.float32) * inputs**-0.5
        adapters[f"{name}.up"] = np.zeros((outputs, RANK), np.float32)
    return adapters


def answer_loss(adapters, config, weights, tokens, chats, is_answer):
    """How badly the answers are predicted, when a token sees only its own chat, up to itself."""
    is_visible = jnp.tri(len(tokens), dtype=bool) & (chats[:, None] == chats)
    x, _ = transform(config, weights | adapters, tokens, is_visible, [None] * config.num_hidden_layers)
    logits = linear(weights, "embed_tokens", x).astype(np.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(tokens, -1))
    return losses.mean(where=jnp.roll(is_answer, -1) == 1)


@functools.partial(jax.jit, static_argnames="config", donate_argnames=("adapters", "state"))
def learn(config, weights, adapters, state, sequence):
    loss, gradients = jax.value_and_grad(answer_loss)(adapters, config, weights, *sequence)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(adapters, updates), state, loss


@jax.jit
def merge(matrix, up, down):
    return (matrix + up @ down).astype(matrix.dtype)


def fine_tune(config, weights, sequence, steps):
    """The weights with trained adapters merged in, and the seconds of the fastest step."""
    names = sorted(name for name in weights if name.endswith(("v_proj", "down_proj")))
    adapters = jax.device_put(new_adapters(weights, names))
    state, seconds = OPTIMIZER.init(adapters), []
    for step in range(steps):
        start = time.perf_counter()
        adapters, state, loss = jax.block_until_ready(learn(config, weights, adapters, state, sequence))
        seconds.append(time.perf_counter() - start)
        print(f"  step {step + 1}: loss {loss:.4f} in {seconds[-1]:.1f} s", flush=True)
    tuned = {name: merge(weights[name], adapters[f"{name}.up"], adapters[f"{name}.down"]) for name in names}
    return weights | tuned, min(seconds)


# Sampling


@functools.partial(jax.jit, static_argnames="config", donate_argnames="caches")
def advance(config, weights, caches, tokens, start):
    """Read `tokens`, which begin at position `start`, and choose the likeliest next one."""
    is_visible = jnp.arange(len(caches[0][0])) <= start + jnp.arange(len(tokens))[:, None]
    x, caches = transform(config, weights, tokens, is_visible, caches, start)
    return caches, linear(weights, "embed_tokens", x[-1]).argmax(keepdims=True)


def generate(config, weights, prompt, capacity):
    """Yield the tokens that follow `prompt`, until the cache is full."""
    empty = np.zeros((capacity, config.num_key_value_heads, config.head_width), weights["norm"].dtype)
    caches = [(jnp.array(empty), jnp.array(empty)) for _ in range(config.num_hidden_layers)]
    tokens, position = jnp.array(prompt), 0
    while position + len(tokens) <= capacity:
        start, position = position, position + len(tokens)
        caches, tokens = advance(config, weights, caches, tokens, start)
        yield tokens.item()


def time_sampling(config, weights, prompt, capacity):
    """The seconds to read `prompt`, and those for each further token."""
    start = time.perf_counter()
    arrivals = [time.perf_counter() for _ in generate(config, weights, prompt, capacity)]
    return arrivals[0] - start, np.diff(arrivals).mean()


def run(config, weights, tokenizer, options):
    """The answers before and after fine-tuning, and the tokens per second of each kind of work."""
    weights = jax.device_put(weights)
    sequence, prompt = pack(tokenizer, options.length), encode_question(tokenizer, options.prompt)
    capacity = max(options.length, len(prompt)) + options.tokens
    (end,) = tokenizer.encode(END).ids

    def answer(label, weights):
        tokens = itertools.islice(generate(config, weights, prompt, capacity), options.tokens)
        text = tokenizer.decode(list(itertools.takewhile(lambda token: token != end, tokens)))
        print(f"  {label}: {text!r}", flush=True)
        return text

    before = answer("before", weights)
    weights, step = fine_tune(config, weights, sequence, options.steps)
    after = answer("after", weights)
    # The packed chats serve as a long prompt. The first time includes compiling.
    reading, sampling = np.min(
        [time_sampling(config, weights, sequence[0], capacity) for _ in range(2)], axis=0
    )
    return (before, after), (options.length / step, options.length / reading, 1 / sampling)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=24, help="the most in an answer")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--length", type=int, default=1024, help="tokens in a step, and in the timed prompt")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--platform", nargs="+", default=["xb_cpu", "cpu"])
    options = parser.parse_args()
    if options.tokens < 1 or options.steps < 2 or options.length < 64:
        parser.error("need at least 1 token, 2 steps and a length of 64")
    jax.config.update("jax_platforms", ",".join(options.platform))

    config, weights, tokenizer = load(options.model, options.dtype)
    answers, speeds = {}, {}
    for platform in options.platform:
        print(f"{platform}: {options.prompt!r}")
        with jax.default_device(jax.devices(platform)[0]):
            answers[platform], speeds[platform] = run(config, weights, tokenizer, options)

    print(f"\n{'tokens per second':18}{'fine-tuning':>12}{'prompt':>12}{'sampling':>12}")
    for platform, row in speeds.items():
        print(f"{platform:18}" + "".join(f"{speed:12.1f}" for speed in row))
    if len(answers) == 1:
        return
    if len(set(answers.values())) == 1:
        print("The answers are the same.")
    elif options.dtype == "float32":
        sys.exit("The answers differ.")
    else:
        print("The answers differ, as they may in bfloat16.")


if __name__ == "__main__":
    main()
