"""What vLLM's source asks of the objects that the plugin replaces, also where no CPU gets to."""

import ast
import functools
import importlib.util
import inspect
from pathlib import Path
from unittest import mock

import pytest
from unicomm_vllm import _flashinfer
from unicomm_vllm._graphs import CaptureOnly

pytestmark = pytest.mark.frameworks("torch")

VLLM = Path(importlib.util.find_spec("vllm").origin).parent
#: We replace its methods, or do not call them.
COMMUNICATOR = "distributed/device_communicators/cuda_communicator.py"


@functools.cache
def sources():
    return {str(path.relative_to(VLLM)): path.read_text() for path in VLLM.rglob("*.py")}


def nodes(kind, *words):
    """Of the files that have one of the words."""
    for name, text in sources().items():
        if name != COMMUNICATOR and any(word in text for word in words):
            yield from (node for node in ast.walk(ast.parse(text)) if isinstance(node, kind))


def attributes_read(is_source, *words):
    """Those of each expression that `is_source`, and of the variables that it is assigned to."""
    found = set()
    for function in nodes(ast.FunctionDef, *words):
        inside = [*ast.walk(function)]
        names = {
            ast.unparse(node.targets[0])
            for node in inside
            if isinstance(node, ast.Assign) and is_source(ast.unparse(node.value))
        }
        for node in inside:
            if isinstance(node, ast.Attribute):
                owner = ast.unparse(node.value)
                found |= {node.attr} if owner in names or is_source(owner) else set()
    return found


def test_the_stand_in_has_all_that_is_read_of_the_custom_all_reduce():
    def is_source(text):
        return "communicator" in text and text.endswith((".ca_comm", "'ca_comm', None)"))

    read = attributes_read(is_source, "ca_comm")
    assert read == {name for name in dir(CaptureOnly(mock.Mock())) if not name.startswith("_")}


def test_the_workspace_has_all_that_is_read_of_flashinfers():
    def is_source(text):
        return "get_fi_ar_" in text.partition("(")[0] or text.startswith("get_workspace_fn(")

    read = attributes_read(is_source, "get_fi_ar_")
    assert "is_buffer_size_sufficient" in read
    assert read <= {*dir(_flashinfer.Workspace(None, "mnnvl"))}


def test_each_pattern_and_argument_of_the_fused_all_reduce_is_served():
    names = {node.attr for node in nodes(ast.Attribute, "AllReduceFusionPattern")}
    patterns = {name for name in names if name.startswith(("kAR", "kAllReduce", "kMoE"))}
    assert patterns == {"kAllReduce", *_flashinfer.NORM_PATTERNS}
    calls = [
        node
        for node in nodes(ast.Call, "allreduce_fusion(")
        if ast.unparse(node.func).endswith(".allreduce_fusion")
    ]
    given = {keyword.arg for call in calls for keyword in call.keywords}
    taken = inspect.signature(_flashinfer._reduce_and_norm).parameters
    assert given - {*taken} == {"input", "workspace", "pattern"}
