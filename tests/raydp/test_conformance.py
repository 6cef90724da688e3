"""The conformance checks that read a DataFrame, on Spark that raydp started."""

import pytest

from tests.conformance.kits import KITS
from tests.conformance.test_predictions import (  # noqa: F401
    test_carried_columns_come_back_unchanged,
    test_dense_and_sparse_vectors_make_one_tensor_and_outputs_make_a_vector,
)
from tests.conformance.test_rows import test_no_rows  # noqa: F401
from tests.conformance.test_weights import (  # noqa: F401
    test_shuffled_training_depends_on_neither_workers_nor_partitions,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=KITS)
def kit(request, spark):
    return request.param.load()


@pytest.fixture
def workers():
    return 2
