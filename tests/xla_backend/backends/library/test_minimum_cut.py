import itertools
import random

from xla_backend.backends.library.minimum_cut import Net, source_side


def test_it_finds_the_smallest_of_the_cheapest_sides():
    generator, free = random.Random(0), range(6)
    subsets = [{"source", *x} for size in range(7) for x in itertools.combinations(free, size)]
    for _ in range(150):
        nodes = [*free, "source", "sink"]
        nets = [
            Net(generator.randint(1, 5), dict.fromkeys(generator.sample(nodes, generator.randint(1, 3))))
            for _ in range(generator.randint(0, 14))
        ]
        costs = [
            sum(x.cost for x in nets if x.nodes.keys() & side and x.nodes.keys() - side) for side in subsets
        ]
        assert source_side(nets, "source", "sink") & set(nodes) == subsets[costs.index(min(costs))]
