"""Draws what an attention variant does, and its inputs.

Arrays here have the axes batch, head, position and feature. A wrapper's layers are part of the batch.
"""

import dataclasses
import math

import ml_dtypes
import numpy as np

F32, BF16, F16 = map(np.dtype, (np.float32, ml_dtypes.bfloat16, np.float16))

LIBRARIES = ("jax.nn", "flax.linen", "flax.nnx")
SOFTMAXES = (
    "softmax",
    "softmax where",
    "logsumexp",
    "log_softmax",
    "by hand",
    "stop_gradient",
    "divide last",
)
GAUSSIANS = ("gaussian dot", "gaussian differences")
SPELLINGS = ("jax.nn", "jax.nn", "softmax", "sigmoid", *LIBRARIES, *SOFTMAXES, *GAUSSIANS)
MASKS = ("causal", "causal", "window", "lengths", "segments", "array")
POISONED = ("k", "v", "bias", "q", "cotangent")
MOST_SCORES = 500_000


@dataclasses.dataclass
class Recipe:
    """The choices that make one program. A field that keeps its default is a feature that it lacks."""

    spelling: str
    dtype: np.dtype
    score_type: np.dtype = F32
    wrapper: str = "none"
    layers: int = 1
    batch: int = 1
    heads: int = 1
    key_heads: int = 1
    queries: int = 1
    keys: int = 1
    head_size: int = 1
    value_size: int = 1
    layout: str = "BTHD"
    product: str = "einsum"
    sharpness: float = 1.0
    """About the standard deviation of the scores."""
    scale: float = 1.0
    scaling: str = "scores"
    """The scale multiplies the `scores` or the `query`, or is a `parameter` that multiplies the scores."""
    cap: float = 0.0
    bias: str = ""
    """The axes along which the bias varies, from BHTS."""
    alibi: bool = False
    dropout: str = ""
    keep_rate: float = 1.0
    shares_dropout: bool = False
    masks: tuple[str, ...] = ()
    offset: int = 0
    """The position among the keys of the first query."""
    window: tuple[int, ...] = ()
    masking: str = "where"
    fill: float = -math.inf
    returns_logsumexp: bool = False
    gradients: tuple[str, ...] = ()
    has_keyless_rows: bool = False
    poisoned: str = ""
    poison: float = 0.0
    is_poison_seen: bool = False

    @property
    def is_jax_nn(self):
        """Whether `jax.nn.dot_product_attention` does the work, as it does for NNX without dropout."""
        return self.spelling == "jax.nn" or (self.spelling == "flax.nnx" and not self.dropout)

    @property
    def score_shape(self):
        return (self.layers * self.batch, self.heads, self.queries, self.keys)

    def shape_along(self, axes):
        """The shape of an array that varies along those of the scores' axes BHTS."""
        return tuple(size if axis in axes else 1 for axis, size in zip("BHTS", self.score_shape, strict=True))

    def __str__(self):
        values = [
            (field.name, getattr(self, field.name), field.default) for field in dataclasses.fields(self)
        ]
        return ", ".join(f"{name}={value}" for name, value, default in values if str(value) != str(default))


def rounded(values, dtype):
    """The nearest values of a type, as f64."""
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(dtype).astype(np.float64)


def visibility(recipe, arrays):
    """Which query sees which key, in the shape of the scores."""
    visible = np.ones(recipe.score_shape, bool)
    ahead = np.arange(recipe.keys) - np.arange(recipe.queries)[:, None] - recipe.offset
    if "causal" in recipe.masks:
        visible &= ahead <= 0
    if "window" in recipe.masks:
        visible &= (-recipe.window[0] <= ahead) & (ahead <= recipe.window[1])
    for index, length in enumerate(arrays.get("key_lengths", ())):
        visible[index, :, :, length:] = False
    for index, length in enumerate(arrays.get("query_lengths", ())):
        visible[index, :, length:] = False
    if "segments" in recipe.masks:
        visible &= arrays["query_segments"][:, None, :, None] == arrays["key_segments"][:, None, None, :]
    return visible & arrays.get("mask", True)


def draw(seed):
    """A recipe, its arrays, and those arrays before any NaN or infinity was put in."""
    random = np.random.default_rng([seed, 0xA77])
    recipe = Recipe(_pick(random, *SPELLINGS), _pick(random, F32, F32, BF16, F16))
    hazard = _pick(random, "keyless", "poison", "poison", "both") if random.random() < 1 / 3 else ""
    recipe.has_keyless_rows = hazard in ("keyless", "both")
    recipe.poisoned = _pick(random, *POISONED) if hazard in ("poison", "both") else ""
    _draw_score_changes(random, recipe)
    _draw_sizes(random, recipe)
    _draw_numbers(random, recipe)
    _draw_results(random, recipe)
    clean = _draw_operands(random, recipe) | _draw_masks(random, recipe)
    return recipe, clean | _draw_poison(random, recipe, clean), clean


def _pick(random, *choices):
    return choices[random.integers(len(choices))]


def _between(random, *ranges):
    low, high = _pick(random, *ranges)
    return int(random.integers(low, high + 1))


def _draw_score_changes(random, recipe):
    is_library = recipe.spelling in LIBRARIES
    if recipe.poisoned == "bias" or random.random() < 0.25:
        recipe.bias = _pick(random, "BHTS", "HTS", "TS", "BS")
    recipe.alibi = recipe.spelling not in GAUSSIANS and random.random() < 0.2
    if not is_library and recipe.spelling not in GAUSSIANS and random.random() < 0.25:
        recipe.cap = _pick(random, 2.0, 5.0, 30.0)
    if recipe.spelling != "jax.nn" and random.random() < (0.5 if recipe.spelling == "flax.nnx" else 0.2):
        recipe.dropout = "multiplier" if is_library else _pick(random, "where", "multiplier")
        recipe.keep_rate = _pick(random, 0.5, 0.75, 0.875)
        recipe.shares_dropout = random.random() < 0.3


def _draw_length(random):
    if random.random() < 0.15:
        return _pick(random, 16, 32, 64, 128, 256, 384)
    return _between(random, (1, 20), (21, 100), (50, 200), (100, 400), (200, 400))


def _draw_head_size(random):
    if random.random() < 0.35:
        return _pick(random, 8, 16, 16, 32, 32, 64, 64, 128, 256)
    return _between(random, (1, 4), (3, 12), (5, 24), (5, 24), (17, 48), (17, 48), (49, 256))


def _draw_sizes(random, recipe):
    recipe.wrapper = _pick(random, "none", "none", "vmap", "scan", "checkpoint")
    recipe.keys = _draw_length(random)
    recipe.queries = _pick(random, *[recipe.keys] * 5, _draw_length(random), _draw_length(random), 1)
    while True:
        recipe.layers = _between(random, (2, 3)) if recipe.wrapper in ("vmap", "scan") else 1
        recipe.batch = _pick(random, 1, 1, 2, 3)
        recipe.heads, recipe.key_heads = _pick(random, (1, 1), (2, 2), (3, 3), (2, 1), (3, 1), (4, 2), (6, 2))
        if math.prod(recipe.score_shape) <= MOST_SCORES:
            break
    is_short = recipe.spelling == "gaussian differences"
    recipe.head_size = recipe.value_size = _between(random, (1, 8)) if is_short else _draw_head_size(random)
    if not recipe.is_jax_nn and random.random() < 0.3:
        recipe.value_size = _draw_head_size(random)
    recipe.layout = _pick(random, "BTHD", "BHTD")
    if recipe.spelling not in LIBRARIES:
        recipe.product = _pick(random, "einsum", "grouped einsum", "matmul", "merged heads")


def _draw_numbers(random, recipe):
    """Draws the scores' type, scale and fill. Each number is one that the program's type holds exactly."""
    is_flax = recipe.spelling.startswith("flax")
    if not recipe.is_jax_nn:
        recipe.score_type = recipe.dtype if is_flax else _pick(random, recipe.dtype, F32)
    recipe.sharpness = _pick(random, 0.1, 1.0, 1.0, 3.0, 3.0 if recipe.spelling in GAUSSIANS else 10.0)
    root = math.sqrt(recipe.head_size)
    if is_flax:
        recipe.scale = 1 / (root if recipe.is_jax_nn else float(rounded(root, recipe.dtype)))
        recipe.scaling = "scores" if recipe.is_jax_nn else "query"
    else:
        recipe.scale = float(rounded(_pick(random, 1 / root, 1 / root, 0.3, 1.0), BF16))
        can_scale_query = recipe.spelling not in (*GAUSSIANS, "jax.nn")
        recipe.scaling = _pick(random, "scores", "parameter", "query" if can_scale_query else "scores")

    lowest = float(ml_dtypes.finfo(recipe.score_type).min)
    if recipe.spelling in LIBRARIES:
        fill = 0.7 * lowest if recipe.is_jax_nn else lowest
    elif recipe.spelling == "softmax where":
        fill = -math.inf
    else:
        ways = [("where", -math.inf), ("where", -1e30), ("where", lowest), ("add", -math.inf), ("add", -1e9)]
        recipe.masking, fill = _pick(random, *ways)
    recipe.fill = float(rounded(fill, recipe.score_type))


def _draw_results(random, recipe):
    recipe.returns_logsumexp = recipe.spelling in (*SOFTMAXES, "jax.nn") and random.random() < 0.25
    if recipe.poisoned == "cotangent" or random.random() < 0.7:
        has = {"scale": recipe.scaling == "parameter", "slopes": recipe.alibi, "bias": recipe.bias}
        operands = _pick(random, *["qkv"] * 7, "q", "kv", "v")
        recipe.gradients = (*operands, *(name for name in has if has[name] and random.random() < 0.7))


def _draw_operands(random, recipe):
    def normal(shape, deviation=1.0, dtype=recipe.dtype):
        return (deviation * random.standard_normal(shape)).astype(dtype)

    batch, heads, queries, keys = recipe.score_shape
    spread = 2 * recipe.head_size if recipe.spelling in GAUSSIANS else math.sqrt(recipe.head_size)
    deviation = math.sqrt(recipe.sharpness / (recipe.scale * spread))
    arrays = {
        "q": normal((batch, heads, queries, recipe.head_size), deviation),
        "k": normal((batch, recipe.key_heads, keys, recipe.head_size), deviation),
        "v": normal((batch, recipe.key_heads, keys, recipe.value_size)),
    }
    if recipe.scaling == "parameter":
        arrays["scale"] = np.asarray(recipe.scale, F32)
    if recipe.bias:
        arrays["bias"] = normal(recipe.shape_along(recipe.bias))
    if recipe.alibi:
        arrays["slopes"] = rounded(2 ** -random.uniform(1, 8, heads), BF16).astype(F32)
    if recipe.dropout:
        arrays["dropout_key"] = random.integers(0, 1 << 32, (recipe.layers, 2), np.uint32)
    # Small cotangents keep the gradients of parameters, which are long sums, within f16.
    if recipe.gradients:
        arrays["cotangent"] = normal((batch, heads, queries, recipe.value_size), 0.25)
    if recipe.gradients and recipe.returns_logsumexp:
        arrays["logsumexp_cotangent"] = normal((batch, heads, queries), 0.25)
    return arrays


def _draw_masks(random, recipe):
    """Draws until some rows are keyless just if the recipe says so. With poison, it has to hide something."""
    while True:
        recipe.masks = tuple(sorted({_pick(random, *MASKS) for _ in range(_pick(random, 0, 1, 1, 1, 2))}))
        recipe.offset = _pick(random, 0, recipe.keys - recipe.queries)
        window = (_between(random, (0, 8), (9, 150)), _between(random, (0, 0), (1, 70)))
        recipe.window = window if "window" in recipe.masks else ()
        arrays = _draw_mask_arrays(random, recipe)
        visible = visibility(recipe, arrays)
        has_nothing_hidden = recipe.poisoned and recipe.keys > 1 and visible.all()
        if visible.any(-1).all() != recipe.has_keyless_rows and not has_nothing_hidden:
            return arrays


def _draw_mask_arrays(random, recipe):
    batch, _, queries, keys = recipe.score_shape
    arrays = {}
    if "lengths" in recipe.masks:
        arrays["key_lengths"] = random.integers(1, keys + 1, batch, np.int32)
        if recipe.has_keyless_rows and random.random() < 0.5:
            arrays["query_lengths"] = random.integers(0, queries + 1, batch, np.int32)
        elif recipe.has_keyless_rows:
            arrays["key_lengths"][random.integers(batch)] = 0
    if "segments" in recipe.masks:
        segments = np.cumsum(random.random((batch, keys)) < 3 / keys, axis=1, dtype=np.int32)
        arrays["key_segments"] = segments
        arrays["query_segments"] = segments[:, np.arange(queries) * keys // queries].copy()
        if recipe.has_keyless_rows:
            arrays["query_segments"][random.integers(batch), random.integers(queries) :] = -1
    if "array" in recipe.masks:
        shape = recipe.shape_along(_pick(random, "BHTS", "BTS", "TS", "BS"))
        block = _pick(random, 1, 1, 24, 64)
        blocks = random.random((*shape[:2], shape[2] // block + 1, keys // block + 1))
        mask = blocks[:, :, np.arange(shape[2]) // block][..., np.arange(keys) // block] < 0.6
        mask[..., random.integers(keys)] = True
        if recipe.has_keyless_rows:
            mask &= random.random((*shape[:3], 1)) < 0.8
        arrays["mask"] = np.ascontiguousarray(mask)
    return arrays


def _draw_poison(random, recipe, arrays):
    """An array with a NaN or an infinity: in any query's row, or in a place that the fewest see."""
    name = recipe.poisoned
    if not name:
        return {}
    array = arrays[name].copy()
    visible = visibility(recipe, arrays)
    if name == "bias":
        viewers = visible.sum(tuple(axis for axis in range(4) if array.shape[axis] == 1), keepdims=True)
    elif name in ("k", "v"):
        viewers = visible.reshape(len(array), recipe.key_heads, -1, recipe.keys).sum(2)
    else:
        viewers = np.ones(array.shape[:3], int)
    place = tuple(_pick(random, *np.argwhere(viewers == viewers.min())))
    if name != "bias" and random.random() < 0.5:
        place += (random.integers(array.shape[-1]),)
    array[place] = recipe.poison = _pick(random, math.nan, math.nan, math.inf, -math.inf)
    recipe.is_poison_seen = bool(viewers.min())
    return {name: array}
