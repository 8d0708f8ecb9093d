"""Running a public function with a kernel of the test's choosing."""

from contextlib import contextmanager

from flashpool._cpu import choosing
from flashpool._engine import dispatch


@contextmanager
def forced(kernel):
    """Neither takes a plan that an earlier call left, nor leaves one. It lists the choices made."""
    dispatch.forget()
    try:
        with choosing.forcing(kernel) as choices:
            yield choices
    finally:
        dispatch.forget()
