"""Every Python example in the README and docs/ runs, a page at a time, on two ranks."""

import importlib.util
import os
import re

import pytest
import ranks
import torch
import torch.distributed as dist
from manual import PAGES, examples
from oracles import timm_optim
from torch.nn.parallel import DistributedDataParallel

# That page also has commands, and a test of its own among the trainer's.
SCRIPTS = [page for page in PAGES if page.name != "pretraining.md"]


def run_page(page, folder):
    os.chdir(folder)
    ranks.pose_as_torchrun()
    dist.barrier()
    dist.destroy_process_group()  # a page starts its own, as a user's script would
    names = {"__name__": "__main__"}
    if page.name == "README.md":  # its example is a fragment of such a script
        dist.init_process_group("gloo")
        names |= dict(model=DistributedDataParallel(torch.nn.Linear(2, 2)), batch=torch.ones(2))
    for i, code in enumerate(examples(page)):
        if "from timm" in code:
            timm_optim()
        file = folder / f"example_{i}_on_{os.environ['RANK']}.py"  # TorchScript reads the source
        file.write_text(code)
        exec(compile(code, file, "exec"), names)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, SCRIPTS)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    for package in "transformers", "lightning", "accelerate", "timm":
        if re.search(f"(import|from) {package}", page.read_text()) and not importlib.util.find_spec(
            package
        ):
            pytest.skip(f"{package} is not installed")
    ranks.run(2, run_page, page, tmp_path, timeout=200)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles}
