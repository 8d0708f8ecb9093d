"""Jobs on the compile thread give their results and errors to the caller, and change nothing else."""

import gc
import threading
from unittest import mock

import pytest

from flashpool._jit import compile_thread


@compile_thread.on_compile_thread
def where(nested=False):
    return (threading.get_ident(), gc.isenabled(), *(where() if nested else ()))


def test_a_job_and_those_within_it_share_another_thread():
    thread, collecting, inner_thread, _ = where(nested=True)
    assert thread == inner_thread != threading.get_ident()
    assert not collecting and gc.isenabled()


def test_an_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        compile_thread.on_compile_thread(divmod)(1, 0)
    assert gc.isenabled()


def test_a_process_that_can_start_no_thread_does_the_job_itself():
    with mock.patch.object(
        compile_thread, "start_new_thread", side_effect=RuntimeError("can't start new thread")
    ):
        assert where(nested=True)[::2] == (threading.get_ident(),) * 2
    assert where()[0] != threading.get_ident()
    assert threading.stack_size() == 0
