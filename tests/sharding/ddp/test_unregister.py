"""unregister_ddp() leaves the process as register_ddp found it."""

import gc
import threading
import time

import pytest
import torch
import torch.distributed as dist
from models import sharded, train
from torch._dynamo import eval_frame
from torch._dynamo.callback import callback_handler
from torch.optim.optimizer import _global_optimizer_pre_hooks


def snapshot(ddp):
    return dict(
        dynamo=eval_frame._callback_from_stance,
        compile_callbacks=list(callback_handler.start_callbacks),
        step_hooks=dict(_global_optimizer_pre_hooks),
        groups=list(dist.distributed_c10d._world.pg_map),
        classes=[type(param) for param in ddp.parameters()],
        modules=[(m._compiled_call_impl, type(m._parameters)) for m in ddp.module.modules()],
        threads={thread.name for thread in threading.enumerate()},
    )


@pytest.mark.ranks(2)
def test_every_patch_group_and_thread_is_gone():
    ddp, optimizer = sharded("no hook")
    before = snapshot(ddp)
    for _ in range(2):
        optimizer.register_ddp(ddp, overlap_gather=True, compress=True)
        train(ddp, optimizer, 2)
        assert all(value != before[key] for key, value in snapshot(ddp).items())
        optimizer.unregister_ddp()
        gc.collect()
        deadline = time.monotonic() + 10
        while snapshot(ddp) != before and time.monotonic() < deadline:  # the thread ends by itself
            time.sleep(0.01)
        assert snapshot(ddp) == before
    torch.compile(ddp.module, backend="eager")(torch.ones(1, 2, 3, 3))
