"""Seeded `pairwise_fold`s, built by hand, and their comparison with the evaluator on a device."""

import dataclasses
import random

import jax.numpy as jnp
import numpy as np

import xla_backend as xb
from tests.support.opencl_devices import execute, whole_numbers
from tests.support.programs import run
from transfer import Shape
from transfer.element_type import S32, ElementType
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, apply, where
from xla_backend.hlo.attributes import PairwiseForm
from xla_backend.hlo.ir import Module
from xla_backend.hlo.pairwise import pairwise_fold

bf16 = jnp.bfloat16
_ROUNDING = {bf16: 2.0**-8, np.float16: 2.0**-10, np.float32: 2.0**-18, np.float64: 2.0**-46}
"""How far a total may be off, for each unit of its terms' magnitudes. Halves take a rounded term."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FoldCase:
    """A pair is hidden unless its column lies within `window` before its line, counted from the ends."""

    kept: int
    folded: int
    batch: tuple = ()
    products: tuple = ()
    """The depth and the type of each."""
    mixes: tuple = ()
    """The width and the type of each."""
    folds: tuple = ()
    biases: tuple = ()
    """Each is `k`, `f`, `kf` or `fk` for the sides along which it varies, as memory has them, or is empty."""
    sums: type = np.float32
    has_softmax: bool = True
    window: int | None = None
    hidden_score: float = -np.inf
    has_ceilings: bool = False
    block: int = 64
    parts: int = 1
    unused: tuple = ()
    precision: str = "DEFAULT"
    seed: int = 0

    @property
    def visible(self):
        distances = np.arange(-self.kept, 0)[:, None] - np.arange(-self.folded, 0)
        return (distances >= 0) & (distances < self.window) if self.window else np.ones(distances.shape, bool)

    def _ceilings(self):
        starts = [range(0, extent, self.block) for extent in (self.kept, self.folded)]
        is_seen = np.logical_or.reduceat(np.logical_or.reduceat(self.visible, starts[0], 0), starts[1], 1)
        hidden = self.hidden_score if self.has_softmax else -np.inf
        ceilings = np.where(is_seen, [np.inf, np.nan][self.seed % 2], hidden).astype(self.sums)
        return ceilings.reshape((1,) * len(self.batch) + ceilings.shape)

    def arguments(self):
        """Factors, biases, matrices and ceilings. Products are exact, and any operand may be broadcast."""
        dice = random.Random(self.seed)

        def numbers(dtype, *sizes):
            batch = [size if dice.random() < 0.8 else 1 for size in self.batch]
            return (whole_numbers(*batch, *sizes, seed=dice.getrandbits(20)) / 4).astype(dtype)

        sides = {"k": self.kept, "f": self.folded}
        sizes = {"": (1, 1), "k": (self.kept, 1), "f": (1, self.folded)}
        return [
            *(numbers(dtype, side, depth) for depth, dtype in self.products for side in sides.values()),
            *(numbers(self.sums, *(sizes.get(x) or map(sides.get, x))) for x in self.biases),
            *(numbers(dtype, self.folded, width) for width, dtype in self.mixes),
            *([self._ceilings()] if self.has_ceilings else []),
        ]

    def _computations(self, shapes, magnitudes):
        count = len(self.products)

        def parts(scalars):
            *values, line, column = map(Array, scalars)
            distance = line - column + (self.folded - self.kept)
            score = sum(values[count:], values[0] * 0.25 if count else (distance & 7).astype(sums) * 0.5)
            is_visible = (distance >= 0) & (distance < self.window) if self.window else None
            return score, is_visible, values[1:count]

        def score_of(*scalars):
            score, is_visible, _ = parts(scalars)
            return (where(is_visible, score, self.hidden_score) if self.window else score).instruction

        def terms_of(*scalars):
            score, is_visible, others = parts(scalars[: len(shapes)])
            weight = Array(scalars[-1]) if self.has_softmax else apply("exponential", score * 0.25)
            terms = []
            for number, kind in enumerate(self.kinds):
                term = weight * (sum(others, score) - number) if number or len(others) else weight
                term = abs(term) if magnitudes else term
                if self.window and not self.has_softmax:
                    term = where(is_visible, term, -np.inf if kind == "maximum" else 0)
                terms.append(term.instruction)
            return terms

        sums = ElementType.from_dtype(np.dtype(self.sums))
        if not self.has_softmax:
            return [ops.trace(terms_of, shapes)]
        return [ops.trace(terms_of, [*shapes, Shape(sums)]), ops.trace(score_of, shapes)]

    @property
    def kinds(self):
        return ("mix",) * len(self.mixes) + self.folds

    def module(self, arguments, magnitudes=False):
        """With `magnitudes`, the module sums those of the terms and the matrices."""
        rank, first = len(self.batch) + 2, 2 * len(self.products)
        extents = (*self.batch, self.kept, self.folded)
        form = PairwiseForm(
            extents, len(self.products), self.kinds, self.block, self.parts, self.has_ceilings
        )
        number = Shape(ElementType.from_dtype(np.dtype(self.sums)))
        scalars = [*[number] * (len(self.products) + len(self.biases)), Shape(S32), Shape(S32)]

        def program(*given):
            biases = given[first : first + len(self.biases)]
            swap = [*range(rank - 2), rank - 1, rank - 2]
            inputs = [
                ops.transpose(x, swap) if y == "fk" else x for x, y in zip(biases, self.biases, strict=True)
            ]
            for axis in rank - 2, rank - 1:
                inputs.append(
                    ops.iota(Shape(S32, tuple(extents[axis] if x == axis else 1 for x in range(rank))), axis)
                )
            rest = [ops.elementwise("abs", x) if magnitudes else x for x in given[first + len(biases) :]]
            computations = self._computations(scalars, magnitudes)
            op = pairwise_fold(form, [*given[:first], *inputs, *rest], computations, self.precision)
            return [x for number, x in enumerate(ops.unpack(op)) if number not in self.unused]

        return Module(name="fold", entry=ops.trace(program, map(Shape.of, arguments)))

    @property
    def roundings(self):
        """One for each result that is used."""
        types = [
            *[self.sums] * 2 * self.has_softmax,
            *(x for _, x in self.mixes),
            *[self.sums] * len(self.folds),
        ]
        return [_ROUNDING[x] for number, x in enumerate(types) if number not in self.unused]


def check_fold(device, case, arguments=None, poisoned=None):
    """Compare with the evaluator, and return the executable. Only the device gets `poisoned` arguments."""
    arguments = arguments or case.arguments()
    module = case.module(arguments)
    executable = device.compile(module, xb.Options(verify=True))
    with np.errstate(all="ignore"):
        expected, scales = run(module, *arguments), run(case.module(arguments, magnitudes=True), *arguments)
    results = execute(device, executable, poisoned or arguments)
    for actual, wanted, scale, rounding in zip(results, expected, scales, case.roundings, strict=True):
        is_finite = np.isfinite(wanted)
        np.testing.assert_array_equal(actual[~is_finite], wanted[~is_finite], strict=True, err_msg=str(case))
        # Halves lose the terms below their subnormals, which are small beside a weight of one.
        allowed = rounding * (abs(scale[is_finite]).astype(np.float64) + 2.0**-8)
        assert (abs(actual[is_finite] - wanted[is_finite]) <= allowed).all(), case
    return executable


def random_fold(seed, types, sums=np.float32, longest=150, widest=80):
    """Operands mostly have the first of the `types`."""
    dice = random.Random(seed)

    def size(most):
        unit = dice.choice([1, 1, 2, 8, 16])
        return -(-dice.randint(1, dice.choice([most, most, 8])) // unit) * unit

    def operands():
        count = dice.choice([0, 1, 1, 1, 2, 2, 4])
        return tuple((size(widest), dice.choice([types[0]] * 3 + [*types])) for _ in range(count))

    folded, block, has_softmax = size(2 * longest), dice.choice([16, 32, 64, 64, 128]), dice.random() < 0.6
    mixes, window = operands(), dice.choice([None, 1, 40, 1000])
    kinds = ["add"] if has_softmax else ["add", "maximum"]
    folds = tuple(dice.choices(kinds, k=dice.choice([0, 0, 1, 2]) or int(not mixes)))
    result_count = 2 * has_softmax + len(mixes) + len(folds)
    return FoldCase(
        kept=size(longest),
        folded=folded,
        batch=dice.choice([(), (), (2,), (2, 1, 2)]),
        products=operands(),
        mixes=mixes,
        folds=folds,
        biases=tuple(dice.sample(["", "k", "f", "kf", "fk"], dice.randrange(3))),
        sums=sums,
        has_softmax=has_softmax,
        window=window,
        hidden_score=dice.choice([-np.inf, -1e30]),
        has_ceilings=dice.random() < 0.7,
        block=block,
        parts=min(dice.choice([1, 1, 2, 3]), -(-folded // block)),
        unused=tuple(dice.sample(range(result_count), min(dice.choice([0, 0, 1, 2]), result_count - 1))),
        seed=seed,
    )
