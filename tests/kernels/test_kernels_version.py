"""Compiled kernels are cached by a version number, so their code must not change without it."""

import ast
import hashlib
from pathlib import Path

from minivllm.kernels.cpu.runtime.compile_cache import KERNELS_VERSION

CPU = Path(__file__).parents[2] / "minivllm/kernels/cpu"
COMPILED = ["simd/*", "matmul/*", "quantized/*", "attention/*", "ops/*", "runtime/[ip]*"]
PINNED = {11: "fbf00199223f"}


def code_digest(patterns):
    """Of the code alone: no comment, docstring, import or layout counts."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in CPU.glob(f"{pattern}.py")):
        for node in ast.walk(tree := ast.parse(path.read_text())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                body = node.body[bool(ast.get_docstring(node)) :]
                node.body = [each for each in body if not isinstance(each, ast.ImportFrom)]
        text = ast.unparse(tree).replace('"', "'")  # Python versions quote f-strings differently
        digest.update("".join(each for each in text if each not in "()").encode())
    return digest.hexdigest()[:12]


def test_the_kernels_version_rises_with_their_code():
    """If this fails, raise KERNELS_VERSION, and pin the new pair. Else users run stale code."""
    assert {KERNELS_VERSION: code_digest(COMPILED)} == PINNED
