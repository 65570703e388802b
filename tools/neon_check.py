"""Compile every CPU kernel for 64-bit ARM, on an x86 machine with AVX2. Nothing is run.

usage: python -m tools.neon_check
"""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from unittest import mock

TRIPLE = "aarch64-unknown-linux-gnu"


def portable_modules() -> Iterator[tuple[str, str]]:
    """The kernels' LLVM IR, as it is when no x86 feature is on offer."""
    os.environ |= {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    import numba
    import numpy as np

    from minivllm.kernels.batch import SAMPLE, SPAN
    from minivllm.kernels.cpu.simd import records, vector

    vector.FEATURES.clear()  # Numba must still build for this machine, but our code sees none
    from minivllm.kernels.cpu.attention.pages import PageLayout
    from minivllm.kernels.cpu.attention.products import product_kernel
    from minivllm.kernels.cpu.quantized.linking import multiply_kernel
    from minivllm.kernels.cpu.quantized.packing import pack_quantized
    from minivllm.kernels.cpu.runtime.compile_cache import LINKED
    from minivllm.kernels.cpu.runtime.program import work
    from tests.support.codes import random_codes

    for each in LINKED:
        yield each.symbol, each.link(cache=False).inspect_llvm()
    page = PageLayout("fp16", 64)
    for values in (False, True):
        yield f"attention, {values=}", product_kernel(page, values).inspect_llvm()
    for kind in ("Q4_K", "Q6_K", "IQ4_XS", "FP8"):
        layout = pack_quantized(random_codes(kind, 1, 256), None, False)["layout"]
        yield kind, multiply_kernel(layout).inspect_llvm()
    arrays = [
        np.zeros(1, kind)
        for kind in (records.OP, np.int64, records.STEP, SPAN, SAMPLE, records.SAMPLE_OPTIONS)
    ]
    with mock.patch("platform.machine", return_value="aarch64"):
        work.compile(tuple(map(numba.typeof, (*arrays, 0, 0, 0))))
    yield "work", work.inspect_llvm(work.signatures[0])


def assembly(text: str) -> str:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(TRIPLE).create_target_machine(features="+neon")
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    return str(machine.emit_assembly(module))


if __name__ == "__main__":
    cache = tempfile.TemporaryDirectory()  # cached code has no IR to show
    os.environ["NUMBA_CACHE_DIR"] = cache.name
    for name, code in portable_modules():
        count = len(re.findall(r"fmla\s+v\d+\.4s", assembly(code)))
        print(f"{name}: {count} vector multiply-adds", flush=True)
        if not count:
            sys.exit(f"{name} does not use NEON")
