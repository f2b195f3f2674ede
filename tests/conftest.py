import contextlib
import functools
import gc
import inspect
import os
from pathlib import Path

import pytest
import ranks
import torch
from hypothesis import HealthCheck, settings

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["NCCL_SOCKET_IFNAME"] = "lo"
os.environ["TP_SOCKET_IFNAME"] = "lo"
# TF32 convolutions are 1e-3 off the oracles. As a variable, this reaches the ranks' processes too.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# gloo's network thread spins on a lock whose holder it has just preempted. Under this policy, which
# every process of a test inherits, a waking thread preempts nobody. Ranks run a quarter faster.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# The collector runs less often, here and in each Python that a test starts.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))])
)
gc.set_threshold(200_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk all that the tests have imported


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton would report leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.set_num_threads(1)
    torch.manual_seed(0)


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("ranks"):
        metafunc.fixturenames.append("world_size")
        sizes = [pytest.param(n, marks=[pytest.mark.slow] * (n > 2)) for n in mark.args]
        metafunc.parametrize("world_size", sizes, ids="on {}".format)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """`@pytest.mark.ranks(2, 3)` runs the test's body on each of two ranks, and of three."""
    if mark := pyfuncitem.get_closest_marker("ranks"):
        test, given = pyfuncitem.obj, pyfuncitem.funcargs
        arguments = {n: given[n] for n in inspect.signature(test).parameters if n in given}
        size = pyfuncitem.callspec.params["world_size"]
        ranks.run(size, functools.partial(test, **arguments), **mark.kwargs)
        return True


def patch_triton_once(monkeypatch):
    """The interpreter patches `tl` at a launch. It need not at each of our inner calls, too."""
    from triton.runtime.interpreter import InterpretedFunction

    patch_and_call = InterpretedFunction.__call__

    def call(self, *args, **kwargs):
        if self.fn.__module__.startswith("dist_mars"):
            return self.rewrite()(*args, **kwargs)
        return patch_and_call(self, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "__call__", call)


@pytest.fixture(
    params=[
        "reference",
        "foreach",
        "fused-cpu",
        pytest.param("triton-interpreter", marks=pytest.mark.slow),
        pytest.param("reference-cuda", marks=pytest.mark.cuda),
        pytest.param("foreach-cuda", marks=pytest.mark.cuda),
        pytest.param("fused-cuda", marks=pytest.mark.cuda),
    ]
)
def kernel(request, monkeypatch):
    """The device, and the options that select each kernel."""
    name = request.param
    if name == "triton-interpreter":
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("the compiled kernel runs instead")
        from dist_mars.kernels import cuda, select

        monkeypatch.setattr(select, "_fused_kernel", lambda device: cuda.TritonKernel)
        patch_triton_once(monkeypatch)
    options = {"reference": {"foreach": False}, "foreach": {"foreach": True}}
    device = "cuda" if name.endswith("cuda") else "cpu"
    return device, options.get(name.split("-")[0], {"fused": True})
