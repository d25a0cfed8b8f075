"""Seeded `pairwise_fold`s, built by hand, and their comparison with the evaluator on a device or a target."""

import dataclasses
import random

import jax.numpy as jnp
import numpy as np

import xla_backend as xb
from codegen.targets.target import Target
from tests.support import cpu
from tests.support.opencl_devices import execute, whole_numbers
from tests.support.programs import run
from transfer import Shape
from transfer.element_type import F32, S32, ElementType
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
    crosses: tuple = ()
    folds: tuple = ()
    biases: tuple = ()
    """Each is `k`, `f`, `kf` or `fk` for the sides along which it varies, as memory has them, or is empty."""
    sums: type = np.float32
    has_softmax: bool = True
    window: int | None = None
    hidden_score: float = -np.inf
    has_ceilings: bool = False
    covers_matrices: bool = True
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
            *(numbers(dtype, self.kept, width) for width, dtype in self.crosses),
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
        return ("mix",) * len(self.mixes) + ("cross",) * len(self.crosses) + self.folds

    def module(self, arguments, magnitudes=False):
        """With `magnitudes`, the module sums those of the terms and the matrices."""
        rank, first = len(self.batch) + 2, 2 * len(self.products)
        extents = (*self.batch, self.kept, self.folded)
        form = PairwiseForm(
            extents,
            len(self.products),
            self.kinds,
            self.block,
            self.parts,
            self.has_ceilings,
            self.covers_matrices,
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

    def roundings(self, has_tf32):
        """One for each result that is used. TF32 has the digits of f16."""
        held = (
            {np.float32: np.float16}
            if has_tf32 and self.sums is np.float32 and self.precision == "DEFAULT"
            else {}
        )
        types = [
            *[self.sums] * 2 * self.has_softmax,
            *(held.get(x, x) for _, x in self.mixes + self.crosses),
            *[self.sums] * len(self.folds),
        ]
        return [_ROUNDING[x] for number, x in enumerate(types) if number not in self.unused]

    def joined(self, results):
        """The totals of all parts of a softmax together, since a part may take another's peak."""
        if not self.has_softmax or self.parts == 1 or 0 in self.unused:
            return results
        peaks, *totals = results
        largest = np.finfo(self.sums).max
        shifts = np.clip(peaks, -largest, largest)
        return [peaks.max(0), *((x * np.exp(shifts - shifts.max(0))).sum(0) for x in totals)]


def _execute(device, module, arguments):
    """The results, and the executable. The device may be a CPU's `Target`, which gives none."""
    if isinstance(device, Target):
        return cpu.execute(cpu.optimize(module, device), arguments, device), None
    executable = device.compile(module, xb.Options(verify=True))
    return execute(device, executable, arguments), executable


def check_fold(device, case, arguments=None, poisoned=None):
    """Compare with the evaluator, and return the executable. Only the device gets `poisoned` arguments."""
    arguments = arguments or case.arguments()
    module = case.module(arguments)
    results, executable = _execute(device, module, poisoned or arguments)
    with np.errstate(all="ignore"):
        expected, scales = run(module, *arguments), run(case.module(arguments, magnitudes=True), *arguments)
        results, expected, scales = map(case.joined, (results, expected, scales))
    has_tf32 = executable and device.compiler.tolerances(device.executor).product_bits == 11
    for actual, wanted, scale, rounding in zip(
        results, expected, scales, case.roundings(has_tf32), strict=True
    ):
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


def random_aligned_fold(seed, longest=150, widest=144):
    """One whose operands are all halves in whole 16 bytes, and whose tiles are not mostly empty."""
    case, dice = random_fold(seed, [bf16], longest=longest), random.Random(seed)

    def operands(given):
        sizes = [dice.choice([64, dice.randrange(8, widest + 1, 8)]) for _ in given[:2]]
        return tuple((size, dice.choice([bf16, np.float16])) for size in sizes)

    return dataclasses.replace(
        case,
        kept=max(case.kept, 33),
        products=operands(case.products or [None]),
        mixes=operands(case.mixes),
        block=max(case.block, 32),
        parts=min(case.parts, -(-case.folded // max(case.block, 32))),
        unused=(),
    )


def attention(dtype, head=32, **changes):
    return FoldCase(products=((head, dtype),), mixes=((head, dtype),), **changes)


def check_skipping(device, dtype, hidden_score, has_softmax=True):
    """Blocks that no line sees hold NaNs, but their ceilings let the device skip them.

    They come before those that raise the peaks. The last tile of lines is cut short.
    """
    case = attention(dtype, kept=37, folded=300, window=50, block=16, has_ceilings=True, parts=2)
    case = dataclasses.replace(case, hidden_score=hidden_score, has_softmax=has_softmax)
    poisoned = case.arguments()
    poisoned[2][: np.flatnonzero(case.visible.any(0))[0] // case.block * case.block] = np.nan
    assert np.isnan(poisoned[2][200]).all()
    check_fold(device, case, poisoned=poisoned)


def check_non_finite(device, dtype):
    """Lines with a NaN score, an infinite one and no finite one. The last column has an infinite value."""
    case = attention(dtype, kept=20, folded=77, biases=("kf",), folds=("add",), block=32)
    *_, bias, matrix = arguments = case.arguments()
    bias[1, 40], bias[2, 50], bias[3], bias[4, :70] = np.nan, np.inf, -np.inf, -np.inf
    matrix[-1, 0] = np.inf
    check_fold(device, case, arguments)


def _fold_of(term, kind, factors, inputs=(), matrices=()):
    """One fold of a function of a product and some inputs. Each matrix is mixed by the same term."""
    extents = tuple(x.dimensions[0] for x in factors)
    form = PairwiseForm(extents, 1, (kind, *["mix"] * len(matrices)), 64, 1, False)
    terms = ops.trace(
        lambda *x: [term(*map(Array, x)).instruction] * len(form.folds),
        [Shape(F32), *(Shape(x.element_type) for x in inputs)],
    )
    return ops.unpack(pairwise_fold(form, [*factors, *inputs, *matrices], [terms], "DEFAULT"))


def _results(device, program, *arguments):
    module = Module(name="folds", entry=ops.trace(program, map(Shape.of, arguments)))
    return _execute(device, module, arguments)[0]


def check_remade_scores(device, dtype, lines=12, depth=100):
    """A kernel that keeps the other side, and holds other things, finds each line's highest score again."""

    def score(product):
        return apply("tanh", product / 77)

    def program(queries, keys, matrix):
        (peaks,) = _fold_of(score, "maximum", [queries, keys])
        along_folded = ops.reshape(peaks, (1, len(arguments[0])))
        return _fold_of(
            lambda x, y: (score(x) == y).astype(F32), "add", [keys, queries], [along_folded], [matrix]
        )

    generator = np.random.default_rng(0)
    arguments = [generator.standard_normal(shape).astype(dtype) for shape in [(lines, depth), (90, depth)]]
    counts, mixed = _results(device, program, *arguments, np.eye(lines, dtype=np.float32))
    assert counts.sum() == lines
    np.testing.assert_array_equal(mixed[0].sum(0), np.ones(lines))


def check_functions_of_products(device):
    """Those that have quick forms are close to the true ones, and exact quotients stay exact."""
    functions = [
        (lambda x: apply("exponential", x), np.exp, 1e-5),
        (lambda x: apply("logistic", x), lambda x: 1 / (1 + np.exp(-x)), 1e-5),
        (lambda x: apply("tanh", x), np.tanh, 1e-6),
        (lambda x: x / 41, lambda x: np.float32(x) / np.float32(41), 0),
        (lambda x: x / 0, lambda x: x / 0, 0),
        (lambda x: x / (x * x + 1), lambda x: x / (x * x + 1), 1e-6),
    ]
    numbers = [0, 1e-9, *np.geomspace(1e-3, 80, 50), 41, 82, 123, 1e6, np.inf, np.nan]
    values = np.array([*numbers, *np.negative(numbers)]).astype(bf16)

    def program(*factors):
        return [_fold_of(function, "add", factors)[0] for function, _, _ in functions]

    results = _results(device, program, values[:, None], np.ones((1, 1), bf16))
    for result, (_, truth, tolerance) in zip(results, functions, strict=True):
        with np.errstate(all="ignore"):
            expected = truth(values.astype(np.float64) + 0).astype(np.float32)
        np.testing.assert_allclose(result.ravel(), expected, rtol=tolerance, atol=2.0**-126)


POSITION_MASKS = {
    "causal": lambda line, column, length: line >= column,
    "band": lambda line, column, length: abs(line - column) < length - 150,
    "prefix": lambda line, column, length: (column < length - 100) | (column <= line),
    "off_the_diagonal": lambda line, column, length: -line != -column,
    "wrapping": lambda line, column, length: column + (2**31 - 100) > length,
}
"""They take 32-bit integers, of which the last is only known at run time."""


def check_position_mask(device, name, length):
    """A mask holds in the steps that it cuts, in those that it hides, and in those that it leaves clear."""
    mask = POSITION_MASKS[name]

    def term(product, *positions):
        return where(mask(*positions), product, 0)

    def program(left, right, limit):
        lines, columns = (ops.iota(Shape(S32, x), axis) for axis, x in enumerate([(length, 1), (1, length)]))
        return _fold_of(term, "add", [left, right], [lines, columns, limit])

    left, right = (whole_numbers(length, 8, dtype=bf16, seed=seed) for seed in (0, 1))
    limit = np.full((1, 1), length, np.int32)
    positions = np.arange(length, dtype=np.int32)
    products = left.astype(np.float32) @ right.astype(np.float32).T
    expected = np.where(mask(positions[:, None], positions, limit), products, 0).sum(1)
    np.testing.assert_array_equal(_results(device, program, left, right, limit)[0].ravel(), expected)
