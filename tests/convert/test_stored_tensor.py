"""Any box of a tensor is read from its files, even while a trainer cuts them."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from yalm_jax.convert.history import tensors
from yalm_jax.convert.history.tensors import Part, Parts, StoredTensor
from yalm_jax.errors import UserError
from yalm_jax.excp.arrays import boxes

SHAPE = (4, 5, 6)
VALUES = np.arange(120).reshape(SHAPE).astype(tensors.FLOAT_TYPES["BF16"])
BOXES = st.tuples(
    *(st.sets(st.integers(0, size), min_size=2, max_size=2).map(sorted).map(tuple) for size in SHAPE)
)


@given(BOXES, st.integers(0, 2), st.integers(1, 3), st.sampled_from([1, 7, 1000]))
def test_any_box_is_read_from_parts_along_any_axis(tmp_path_factory, box, axis, cut, limit):
    file, content, parts = tmp_path_factory.getbasetemp() / "parts", b"odd", []
    for span in ((cut, SHAPE[axis]), (0, cut)):
        own = tuple(span if n == axis else (0, size) for n, size in enumerate(SHAPE))
        parts.append(Part(file, len(content), own))
        content += VALUES[boxes.within(own, boxes.whole(SHAPE))].tobytes()
    file.write_bytes(content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "MAX_READ_ENTRIES", limit)
        values = StoredTensor(file, "w", VALUES.dtype, SHAPE, Parts(parts)).read(box)
    assert np.array_equal(values, VALUES[boxes.within(box, boxes.whole(SHAPE))])


def test_a_file_that_is_cut_during_a_read_gives_an_error_and_no_signal(tmp_path, monkeypatch):
    def read_and_cut(*arguments, real=os.preadv):
        count = real(*arguments)
        os.truncate(file, 0)
        return count

    (file := tmp_path / "model.pt").write_bytes(VALUES.tobytes())
    tensor = StoredTensor.at(file, "w", 0, VALUES.dtype, SHAPE)
    before = tensor.read_all()
    monkeypatch.setattr(os, "preadv", read_and_cut)
    with pytest.raises(UserError, match="has changed while it was read"):
        tensor.read(((0, 4), (0, 5), (0, 3)))
    assert np.array_equal(before, VALUES)
