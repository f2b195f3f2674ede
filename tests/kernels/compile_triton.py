"""Compiles the Triton programs for GPUs that need not be present, and checks the PTX."""

import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dist_mars.comm.triton_quantizer import convert
from dist_mars.kernels import triton_programs as programs
from dist_mars.primitives.triton_memory import WARPS

POINTERS = {"table": "*i64", "grads": "*i64", "owners": "*i32"}
POINTERS |= {"targets": "*i64", "directions": "*i64"}
POINTERS |= {"tensor_of": "*i32", "tensors": "*i64", "factor": "fp32"}
POINTERS |= dict.fromkeys(("buffers", "chunks", "width", "chunk_bytes", "stride", "sources"), "i64")
# Dtype codes of weights, gradients and state: each branch on a code is taken at least once.
DTYPES = [(0, 0, 0), (1, 1, 1), (2, 2, 2), (3, 3, 0)]
INT8 = 4


def ptx(program, arch, warps, **constants):
    constants = {name: constants[name] for name in program.arg_names if name in constants}
    signature = {
        name: "constexpr" if name in constants else POINTERS.get(name, "*fp64")
        for name in program.arg_names
    }
    options = {"num_warps": warps, "enable_fp_fusion": program is not convert}
    signature |= {"owners": "*i64"} if program is convert else {}
    source = ASTSource(program, signature, constants)
    code = triton.compile(source, GPUTarget("cuda", arch, 32), options).asm["ptx"]
    assert f".target sm_{arch}" in code
    assert not re.search(r"\b(atom|red)\.", code), "atomics would make sums depend on timing"
    return code


for arch in 80, 90:
    for flag in False, True:
        ptx(programs.add_up, arch, 1, COUNTS=flag)
        ptx(programs.prepare, arch, 1, ADVANCE=flag)
    for w, g, s in DTYPES:
        ptx(programs.count, arch, WARPS, W=w, G=g, S=s)
        wide = r"\.global\.(v4\.b32|v2\.b64)"
        assert re.search("ld" + wide, ptx(programs.measure, arch, WARPS, G=g, S=s))
        for program in programs.apply, programs.write_momenta, programs.move:
            code = ptx(program, arch, WARPS, W=w, G=g, S=s)
            assert re.search("ld" + wide, code) and re.search("st" + wide, code)
    if arch == 90:  # the slowest to compile
        for program in programs.measure, programs.apply, programs.write_momenta:
            code = ptx(program, arch, WARPS, W=0, G=0, S=INT8)
            # Were the wide path narrow too, its 16 elements a thread would show as single bytes.
            assert 0 < len(re.findall(r"ld\.global\.b8", code)) <= 16
    for quantize, d, mode in (True, 0, 3), (True, 2, 1), (False, 0, 5), (False, 3, 3):
        code = ptx(convert, arch, WARPS, QUANTIZE=quantize, D=d, MODE=mode)
        assert re.search(r"ld\.global\.v[24]\.b32", code) and "fma." not in code
    print(f"sm_{arch}")
