"""Imports point down, and a framework is named only where it must be. The source is only read."""

import ast
import fnmatch
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "tpukit"
ORDER = (
    *("__main__", "cli", "__init__", "api", "callbacks", "keras_fit", "jobs", "training"),
    *("engines", "runs", "tasks", "data", "planner", "hub", "models", "devices", "storage"),
    *("flagfile", "config", "options", "console", "errors"),
)
"""Each part may import only those after it."""

MAY_IMPORT = {
    "tensorflow": (
        *("engines/tensorflow/*", "keras_fit/*", "callbacks/*", "devices/startup.py"),
        *("data/pipeline.py", "data/packing.py", "data/masking.py"),  # which build tf.data's graph
        "training/sorted_passes.py",  # which runs that graph's ops by themselves
        *("hub/tensorflow_files.py", "jobs/export.py"),  # which read and write its files
    ),
    "jax": ("engines/jax/*", "keras_fit/*"),
}
OF_TF_DATA = re.compile(r"\b(Features|Targets|RaggedTensor)\b")
"""A task's function with such a type adds to tf.data's graph, and may import TensorFlow too."""


def imports(node, signature="", typing=False):
    """Each imported name, the signature of its function, and whether only mypy reads it."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, signature, typing) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        yield from ((f"{node.module}.{alias.name}", signature, typing) for alias in node.names)
    elif isinstance(node, ast.FunctionDef):
        signature = signature or ast.unparse(node).partition(":\n")[0]
    for child in ast.iter_child_nodes(node):
        guarded = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        yield from imports(child, signature, typing or (guarded and child in node.body))


def faults(path, source):
    """What is wrong with the imports of a file, whose path is relative to the package."""
    own = path.partition("/")[0].removesuffix(".py")
    for name, signature, typing in imports(ast.parse(source)):
        top, part, *_ = [*name.split("."), None]
        if top == "tpukit" and ORDER.index(part if part in ORDER else "__init__") < ORDER.index(
            own
        ):
            yield f"{path} imports {name}, which is above it"
        framework = name.removeprefix("tpukit.engines.").partition(".")[0]  # or its engine
        if (
            framework == "tensorflow"
            and own == "tasks"
            and (typing or OF_TF_DATA.search(signature))
        ):
            continue
        if not any(fnmatch.fnmatch(path, place) for place in MAY_IMPORT.get(framework, "*")):
            yield f"{path} imports {name}, and so depends on {framework}"


def test_the_order_names_every_part():
    files = PACKAGE.rglob("*.py")
    assert {x.relative_to(PACKAGE).parts[0].removesuffix(".py") for x in files} == set(ORDER)


def test_the_package_keeps_the_rules():
    sources = {x.relative_to(PACKAGE).as_posix(): x.read_bytes() for x in PACKAGE.rglob("*.py")}
    assert [fault for file in sources.items() for fault in faults(*file)] == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("models/a.py", "from tpukit.jobs.job import Job"),
        ("data/a.py", "def f():\n from tpukit import tasks"),
        ("jobs/a.py", "if TYPE_CHECKING:\n import tpukit.keras_fit.dataset"),
        ("jobs/a.py", "from tpukit import train"),
        ("models/a.py", "from tensorflow.python import ops"),
        ("tasks/a.py", "def output():\n import tensorflow"),
        ("engines/jax/a.py", "import tensorflow as tf"),
        ("engines/base.py", "import jax.numpy"),
        ("training/a.py", "from tpukit.engines.jax import builder"),
    ],
)
def test_a_breach_is_found(path, source):
    assert len(list(faults(path, source))) == 1
