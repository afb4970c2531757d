"""Checkpoints store the handler's name, so it can never change."""

import pytest

from yalm_jax import excp
from yalm_jax.excp.handler import HandlerV1


@pytest.mark.quick
def test_orbax_finds_the_handler_under_the_name_that_checkpoints_store():
    stored = "yalm_jax.excp.handler.HandlerV1"
    assert excp.Handler.typestr() == f"{HandlerV1.__module__}.{HandlerV1.__qualname__}" == stored
