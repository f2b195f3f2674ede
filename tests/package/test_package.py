"""What a user gets from pip."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STEP = "import torch, dist_mars; print(dist_mars.__file__, dist_mars.Mars([torch.ones(1)]).kernel)"


def python(*args, **options):
    done = subprocess.run(
        [sys.executable, *args], capture_output=True, text=True, timeout=280, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.slow
def test_import_is_quiet_and_light():
    code = "import sys, dist_mars; print({'hydra', 'matplotlib'} & set(sys.modules))"
    done = python("-W", "error", "-c", code)
    assert (done.stdout, done.stderr) == ("set()\n", "")


def installed(folder, **environment):
    """Builds a wheel from a source archive, and returns options for a Python that imports it."""
    source = folder / "source"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "*.so", "*.egg-info", "runs", "build")
    )
    python(
        "-m", "build", "--no-isolation", "--outdir", folder, source, env=os.environ | environment
    )
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    # Without -S, the checkout's editable install would fill in whatever the wheel lacks.
    path = [str(folder / "site"), *(entry for entry in sys.path if "site-packages" in entry)]
    return dict(cwd=folder, env=os.environ | {"PYTHONPATH": os.pathsep.join(path)})


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_wheel_brings_the_kernel_and_the_configs(tmp_path):
    quick = tmp_path / "c++"  # this is no test of the kernel's speed
    quick.write_text('#!/bin/sh\nexec c++ "$@" -O0 -Dalways_inline=noinline\n')
    quick.chmod(0o755)
    options = installed(tmp_path, CC=str(quick), CXX=str(quick))
    where, kernel = python("-S", "-c", STEP, **options).stdout.split()
    assert Path(where).is_relative_to(tmp_path) and kernel == "fused-cpu"
    shipped = tmp_path / "site/dist_mars/configs"
    listings = [
        sorted(p.relative_to(top) for p in top.rglob("*.yaml"))
        for top in (shipped, ROOT / "configs")
    ]
    assert listings[0] == listings[1]
    for module in (ROOT / "dist_mars").rglob("*.py"):
        assert (tmp_path / "site" / module.relative_to(ROOT)).exists()
    python("-S", "-m", "dist_mars.cli", "train", "steps=2", "nproc=1", "run_dir=run", **options)
    assert (tmp_path / "run/loss.png").exists()


@pytest.mark.slow
def test_without_a_compiler_the_install_succeeds_and_says_so(tmp_path):
    options = installed(tmp_path, CC="false", CXX="false")
    done = python("-S", "-c", STEP, **options)
    assert done.stdout.split()[1] == "foreach" and "C++ compiler" in done.stderr
