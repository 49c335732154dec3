import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from recbole_ext.ops.sparse_rows import Mixes, Rows, add_sums, reference_sums, sums_at
from tests.support import threads


@given(height=st.integers(1, 20), width=st.integers(1, 30), terms=st.integers(0, 40), count=st.integers(1, 3))
def test_sums_of_rows_equal_a_dense_product(height, width, terms, count):
    """Some terms name rows that the matrix lacks."""
    generator = np.random.default_rng(terms)
    dense = generator.normal(size=(height, width)) * (generator.random((height, width)) < 0.3)
    of_mixes, rows = np.sort(generator.integers(5, size=terms)), generator.integers(height + 2, size=terms)
    weights, by_row = generator.random((terms, 2)), np.zeros((5, height + 2, 2))
    np.add.at(by_row, (of_mixes, rows), weights)
    expected, matrix = by_row[:, :height].transpose(2, 0, 1) @ dense, Rows.of(scipy.sparse.csr_array(dense))
    both, first = (Mixes.of(of_mixes, rows, own, 5) for own in (weights, weights[:, 0]))
    cells = np.nonzero(generator.random((5, width)) < 0.5)
    assert reference_sums(matrix, both, width) == pytest.approx(expected, abs=1e-4)
    with threads(count):
        assert add_sums(np.ones((5, width), np.float32), matrix, first) == pytest.approx(1 + expected[0], abs=1e-4)
        assert sums_at(matrix, both, *cells, width) == pytest.approx(expected[:, *cells].T, abs=1e-4)
