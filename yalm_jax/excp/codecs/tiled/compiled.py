"""Compiles the codec's inner loops with Numba, when they are first called."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compiles a loop over arrays, which then runs without the GIL. It cannot call another such function.

    There is no fast math, so each floating-point operation rounds as written, on every CPU.
    """

    @functools.cache
    def build() -> Callable[..., Any]:
        import numba  # only now, since most commands code nothing and it takes a while to load

        jit = functools.partial(numba.njit, function, nogil=True, error_model="numpy")
        try:
            return jit(cache=True)
        except RuntimeError:  # no folder for the cache can be written, as in a read-only container
            return jit()

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return build()(*arguments)

    return cast(Function, call)
