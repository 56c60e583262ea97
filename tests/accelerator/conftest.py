"""A test here that takes ``device`` runs on the stand-in, in its worker, and on CUDA where there is a GPU."""

import inspect

import pytest

from tests.accelerator import stand_in


def pytest_generate_tests(metafunc):
    chosen = any("device" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "device" in metafunc.fixturenames and not chosen:
        metafunc.parametrize("device", [stand_in.NAME, pytest.param("cuda", marks=pytest.mark.cuda)])


def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.funcargs.get("device") != stand_in.NAME:
        return None
    test = pyfuncitem.obj
    stand_in.call(test, **{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters})
    return True
