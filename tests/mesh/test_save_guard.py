"""A shard that is saved as if it were the whole state fails the job, and spares the weights."""

import copy
import io
import os
import pickle

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import parallel, sharded, train
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils._pytree import tree_map_only

from dist_mars import Mars


def on_cpu(state):
    return tree_map_only(torch.Tensor, lambda t: t.detach().cpu().clone(), state)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["hook", "fsdp2"])
def test_every_copy_is_noticed_and_nothing_else(kind, tmp_path):
    model, optimizer = (
        sharded(kind) if kind == "hook" else (m := parallel(kind)[0], Mars(m.parameters()))
    )
    train(model, optimizer, 1)
    for take in [
        lambda: on_cpu(optimizer.state_dict()),
        lambda: copy.deepcopy(get_state_dict(model, optimizer)[1]),
        lambda: list(optimizer.state.values()),
        lambda: [entry["exp_avg"].float() * 1 for entry in optimizer.state.values()],
    ]:
        stored = take()
        if dist.get_rank() == 0:
            with pytest.warns(UserWarning, match="only this rank's shard"):
                torch.save(stored, file := io.BytesIO())
            assert b"DTensor" not in pickle_in(file)
        with pytest.raises(RuntimeError, match="only this rank's shard"):
            train(model, optimizer, 1)
        optimizer.zero_grad()
    torch.save(on_cpu([optimizer.shard_state_dict(), model.state_dict()]), io.BytesIO())
    pickle.dumps([param.detach().float() * 1 for param in model.parameters()])
    for param, entry in optimizer.state.items() if kind == "fsdp2" else ():
        pickle.dumps(param.detach() + entry["exp_avg"])  # they still mix
    copy.copy(next(iter(optimizer.state.values()))["exp_avg"])
    dcp.save({"optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path)
    train(model, optimizer, 1)


def pickle_in(file):
    """Returns what torch.load must understand, without the tensors' bytes."""
    reader = torch._C.PyTorchFileReader(io.BytesIO(file.getvalue()))
    return reader.get_record("data.pkl")


def save_and_end(rank, folder, errors):
    os.dup2(os.open(errors / str(rank), os.O_WRONLY | os.O_CREAT), 2)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    ddp, optimizer = sharded("hook")
    train(ddp, optimizer, 1)
    if rank == 0:
        torch.save([ddp.state_dict(), optimizer.state_dict()], errors / "last.pt")
        save_and_end.log = open(errors / "log", "w")  # noqa: SIM115
        save_and_end.log.write("never closed")
    dist.barrier()
    dist.destroy_process_group()


def test_a_job_that_ends_with_it_fails(tmp_path):
    processes = [
        ranks.CONTEXT.Process(target=save_and_end, args=(r, tmp_path, tmp_path)) for r in range(2)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in processes] == [1, 0]
    assert "RuntimeError: a checkpoint was written" in (tmp_path / "0").read_text()
    assert (tmp_path / "log").read_text() == "never closed"
    assert "module.gain" in torch.load(tmp_path / "last.pt")[0]
