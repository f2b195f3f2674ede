"""Detects whether torchrun, Slurm or MPI has started this process as one rank of a job."""

import os

from dist_mars.train.errors import TrainError

# The variables for the rank, the number of ranks, and the rank on its node. MPI's come before
# Slurm's, since mpirun starts its helpers through srun. Only a step has SLURM_STEP_NUM_TASKS.
LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
# Each of these shows that there are other ranks, unless it has this value.
ALONE = {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0", "SLURM_PROCID": "0"}
ALONE |= dict.fromkeys(("PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE"), "")  # these come with no size


def started_as_rank() -> bool:
    return bool(os.environ.get("RANK") and os.environ.get("WORLD_SIZE"))


def adopt_launcher() -> None:
    """Sets torch's rank variables from another launcher's, so that its processes form one job."""
    if started_as_rank():
        return
    for rank, size, local in LAUNCHERS:
        if os.environ.get(rank) and os.environ.get(size):
            if os.environ[size] != "1":
                os.environ.update(RANK=os.environ[rank], WORLD_SIZE=os.environ[size])
                os.environ.setdefault("LOCAL_RANK", os.environ.get(local, ""))
            return
    for name, alone in ALONE.items():
        if os.environ.get(name, "") not in ("", alone):
            raise TrainError(
                f"{name}={os.environ[name]} makes this process one of several; set both RANK and "
                "WORLD_SIZE, to 0 and 1 if it is to train alone"
            )
