"""The fallback that gathers whole arrays."""

import weakref

from xla_backend.importer import parsing
from xla_backend.importer.sharding.gathering import GatheringImporter


def test_the_importer_lets_go_of_its_module_without_a_collection():
    with parsing.borrowed_context(0):
        importer = GatheringImporter(parsing.parse_here("module {}"), (1, 2))
        reference = weakref.ref(importer)
        del importer
        assert reference() is None
