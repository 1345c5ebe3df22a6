import pytest

from tests.ops.kernel_digests import RECORD, unannounced_changes
from tests.sampling import EVERYTHING
from tests.support import python


@pytest.mark.long
@pytest.mark.skipif(not RECORD.exists(), reason=f"no digests are recorded for this Triton: there is no {RECORD.name}")
def test_kernels_change_only_with_their_operators_version():
    run = python("-m", "tests.ops.kernel_digests", *([] if EVERYTHING else ["--sample"]))
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize(
    ("version", "cases", "is_refused"),
    [(2, {"a": "new"}, True), (1, {"a": "new"}, True), (3, {"a": "new"}, False), (2, {"a": "old", "b": "new"}, False)],
)
def test_a_digest_is_replaced_only_under_a_higher_version(version, cases, is_refused):
    recorded = {"op": {"version": 2, "cases": {"a": "old"}}}
    assert bool(unannounced_changes(recorded, {"op": {"version": version, "cases": cases}})) == is_refused
