"""Chooses what computes an exported model: a class of `transformers`, or code that the export carries."""

import dataclasses

from yalm_jax.convert.hf.classes import DENSE_CLASSES, SPARSE_CLASSES
from yalm_jax.convert.hf.config import options_beyond_class
from yalm_jax.model.architecture import Architecture
from yalm_jax.model.families import FAMILIES


def native_form(architecture: Architecture) -> Architecture | None:
    """The architecture under the family whose class exports it, or None if it needs its own code.

    A dense model takes its family's class. A mixture takes any class that computes it, its family's first.
    """
    if not architecture.experts:
        return architecture if architecture.family in DENSE_CLASSES else None
    forms = (
        dataclasses.replace(architecture, family=family)
        for family in sorted(SPARSE_CLASSES, key=lambda family: family != architecture.family)
        if FAMILIES[family].ends == architecture.ends
    )
    return next((form for form in forms if not options_beyond_class(form)), None)


def is_native(architecture: Architecture) -> bool:
    return native_form(architecture) is not None
