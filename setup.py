"""Finds the packages, and builds the CPU kernel once per instruction set."""

import copy
import os
import platform

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

INSTRUCTION_SETS = {"default": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"]

# Without contraction an element rounds the same way in every pass and instruction set.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-math-errno", "-ffp-contract=off", "-Wno-psabi"]


class BuildKernel(build_ext):
    def build_extension(self, ext: Extension) -> None:
        # The builds run at once from the same sources, so each needs a folder for its objects.
        own = copy.copy(self)
        own.build_temp = os.path.join(self.build_temp, ext.name)
        try:
            build_ext.build_extension(own, ext)
        except (CompileError, LinkError):
            # Apple's clang has no OpenMP; one thread is still better than no kernel.
            ext.extra_compile_args.remove("-fopenmp")
            ext.extra_link_args.remove("-fopenmp")
            build_ext.build_extension(own, ext)


setup(
    # The configs stay at the top of the checkout, where Hydra's users look for them.
    packages=[*find_packages(include=["dist_mars*"]), "dist_mars.configs"],
    ext_modules=[
        Extension(
            f"dist_mars.kernels._cpu_{name}",
            ["dist_mars/kernels/cpu.cpp", "dist_mars/comm/quantizer.cpp"],
            depends=["dist_mars/kernels/lanes.h", "dist_mars/kernels/quantization.h"],
            extra_compile_args=[*FLAGS, *flags, "-fopenmp"],
            extra_link_args=["-fopenmp"],
            optional=True,
            py_limited_api=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    cmdclass={"build_ext": BuildKernel},
    options={
        "build_ext": {"parallel": len(INSTRUCTION_SETS)},
        "bdist_wheel": {"py_limited_api": "cp310"},
    },
)
