import pytest

from tests.support.fuzz_readers import fuzz

COUNTS = {"saved": 400, "cache": 20, "options": 1000, "triples": 500}


@pytest.mark.parametrize(("reader", "count"), COUNTS.items())
def test_damaged_input_gives_only_our_errors_and_no_wrong_result(reader, count, tmp_path):
    assert fuzz(reader, range(count), tmp_path) == count
