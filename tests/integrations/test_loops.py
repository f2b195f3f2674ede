"""The table in docs/guides/saving.md: a loop of one's own saves on three ranks and resumes on two.

The frameworks' rows are in test_frameworks.py, ZeroRedundancyOptimizer's is in
test_torch_distributed_optim.py, and the trainer's is in train/test_trainer_ranks.py.
"""

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import OPTIONS, Net, parallel, sharded, timm_run, train
from oracles import assert_same_training
from torch.distributed.checkpoint import state_dict as sd
from torch.nn.parallel import DistributedDataParallel

from dist_mars import Mars

PLAIN = dict(channels_last=False, scalar=False)
WHOLE = sd.StateDictOptions(full_state_dict=True)


def build(loop):
    if loop == "ShardedMars":
        return sharded("hook", Net(**PLAIN))
    model = parallel("fsdp2")[0] if loop == "FSDP2" else DistributedDataParallel(Net(**PLAIN))
    return model, Mars(model.parameters(), **OPTIONS)


def save(loop, form, path):
    model, optimizer = build(loop)
    train(model, optimizer, 2)
    if form == "DCP":
        dcp.save(dict(zip("mo", sd.get_state_dict(model, optimizer))), checkpoint_id=path)
    else:
        weights = sd.get_model_state_dict(model, options=WHOLE)
        whole = optimizer.full_state_dict(to=0) if loop == "FSDP2" else None
        if loop == "ShardedMars":
            optimizer.consolidate_state_dict()
        if dist.get_rank() == 0:
            torch.save((weights, whole or optimizer.state_dict()), path)
    train(model, optimizer, 1, 2)  # a save that resumes does not stop the run


def resume(loop, form, path):
    model, optimizer = build(loop)
    if form == "DCP":
        weights, state = sd.get_state_dict(model, optimizer)
        dcp.load(dict(m=weights, o=state), checkpoint_id=path)
        sd.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    else:
        weights, state = torch.load(path, map_location="cpu")
        sd.set_model_state_dict(model, weights, options=WHOLE)
        optimizer.load_state_dict(state)
    assert_same_training(train(model, optimizer, 2, 2), timm_run(Net(**PLAIN), steps=4))


@pytest.mark.parametrize("form", ["one file", "DCP"])
@pytest.mark.parametrize("loop", ["Mars", "ShardedMars", "FSDP2"])
def test_a_save_resumes_on_fewer_ranks(loop, form, tmp_path):
    ranks.run(3, save, loop, form, tmp_path / "saved")
    ranks.run(2, resume, loop, form, tmp_path / "saved")
