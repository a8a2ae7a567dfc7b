"""Validation and equality of `Format` descriptions, and their agreement with ggml."""

import dataclasses
import pickle

import pytest

import nq
from nq.blocks.codes import Table
from nq.blocks.fields import Half, Integer, view


def test_name_and_block_sizes_match_ggml(format, ggml):
    traits = ggml._get_type_traits(format.ggml_id).contents
    assert traits.name.decode().lower() == format.name
    assert (traits.block, traits.size) == (format.block_size, format.block_bytes)


def test_overlapping_fields_are_rejected():
    with pytest.raises(ValueError, match="each bit of a block once"):
        dataclasses.replace(nq.formats["q4_0"], scale=Half(view(1, 16)))


def test_formats_compare_equal_by_content():
    format = nq.formats["q4_0"]
    assert pickle.loads(pickle.dumps(format)) == format
    reversed_codes = dataclasses.replace(format.codes, bits=format.codes.bits[::-1])
    assert dataclasses.replace(format, codes=reversed_codes) != format


@pytest.mark.parametrize(
    ("scale_count", "codes"),
    [
        (2, Integer(view(4, 4, count=96), zero=8)),
        (1, Integer(view(2, 8, count=32), zero=127)),
        (1, Integer(view(2, 4, count=32), zero=7.5)),
        (1, Integer(view(2, 4, count=32), zero=8, step=2)),
        (1, Integer(view(2, 12, count=32))),
        (1, Table(view(2, 1, count=32), (-1, 0, 1))),
    ],
)
def test_unsupported_description_is_rejected(scale_count, codes):
    with pytest.raises(ValueError, match="invalid"):
        nq.Format(
            "invalid", -1, codes, Half(view(0, 16, count=scale_count)), nq.formats["q4_0"].search
        )
