"""Stored JSON is parsed by the schema of its version, or refused in words."""

import json

import msgspec
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from yalm_jax.errors import UserError
from yalm_jax.storage.records import parse_record


class V1(msgspec.Struct):
    steps: list[int]


class V2(V1):
    name: str


def parse(content, max_bytes=1 << 20):
    return parse_record(content, "run/a.json", {1: V1, 2: V2}, "Mend it.", max_bytes)


def test_the_version_chooses_the_schema_and_a_later_one_asks_for_an_upgrade():
    record = {"steps": [1], "name": "Толстой"}
    assert parse(json.dumps(record | {"version": 1}).encode()) == V1([1])
    assert parse(json.dumps(record | {"version": 2}).encode("utf-8-sig")) == V2([1], "Толстой")
    with pytest.raises(UserError, match=r"run/a.json has format version 3\. Upgrade"):
        parse(b'{"version": 3}')


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"version": 2, "steps": []}', "name"),
        (b'{"version": 1, "steps": [1, true]}', r"steps\[1\]"),
        (b'{"version": "1", "steps": []}', "version"),
        (b'{"version": 1, "steps": [', "Expecting"),
        (b"\xff", "decode"),
        (b"[" * 100_000, "recursion"),
        (b" " * (1 << 20) + b"{}", "over 1,048,576 bytes"),
    ],
    ids=["missing", "mistyped", "version", "cut short", "not text", "deep", "long"],
)
def test_damage_is_refused_with_its_cause_and_the_fix(content, cause):
    with pytest.raises(UserError, match=rf"^run/a.json is damaged: .*{cause}.* Mend it\.$"):
        parse(content)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=3)
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4)


@seed(0)
@given(st.integers(1, 2), st.lists(st.integers()) | JSON, st.text() | JSON)
def test_a_record_opens_as_it_was_written_if_and_only_if_it_fits_its_schema(version, steps, name):
    content = json.dumps({"version": version, "steps": steps, "name": name}).encode()
    has_steps = isinstance(steps, list) and all(type(step) is int for step in steps)
    if has_steps and (version == 1 or isinstance(name, str)):
        assert parse(content) == (V1(steps) if version == 1 else V2(steps, name))
    else:
        with pytest.raises(UserError, match="is damaged"):
            parse(content)
