"""What may import what, and what every public name must come with."""

import ast
import doctest
import graphlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compatibility.public import public_objects

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "keras_attention"
ORDER = [
    "backend",
    "support",
    "files",
    "core",
    "positions",
    "cache",
    "layers",
    "drop_in",
    "decoding",
    "generation",
    "training",
    "models",
    "text",
    "convert",
    "serving",
    "inspection",
]
FILES = [path for path in sorted(PACKAGE.rglob("*.py")) if path.parent != PACKAGE]


def names_used(path):
    """The dotted names that a file imports, anywhere in it, and its chains of attributes."""
    package = ".".join(path.parent.relative_to(ROOT).parts)
    imported, chains = set(), set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            imported |= {f"{module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute):
            chains.add(ast.unparse(node))
    return imported, chains


USED = {path.relative_to(PACKAGE): names_used(path) for path in FILES}
IMPORTS = [(path, name) for path, (imported, _) in USED.items() for name in sorted(imported)]


def python(code, **environment):
    options = {"cwd": ROOT, "env": os.environ | environment, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-c", code], **options)


def test_a_folder_imports_only_from_those_before_it():
    assert {path.parts[0] for path in USED} == set(ORDER)
    assert [path.name for path in PACKAGE.glob("*.py")] == ["__init__.py"]
    for path, name in IMPORTS:
        top, _, rest = name.partition(".")
        if top == "keras_attention":
            folder = path.parts[0]
            # Decoding knows no layer.
            allowed = (
                ORDER[: ORDER.index("positions")]
                if folder == "decoding"
                else ORDER[: ORDER.index(folder)]
            )
            assert rest.split(".")[0] in [*allowed, folder], f"{path} imports {name}."


def module_of(name):
    """The file of the package that a dotted name is, or is in; None for any other name."""
    parts = name.split(".")[1:] if name.startswith("keras_attention.") else []
    for count in range(len(parts), 0, -1):
        for path in (Path(*parts[:count]).with_suffix(".py"), Path(*parts[:count], "__init__.py")):
            if path in USED:
                return path
    return None


def test_no_modules_import_each_other_in_a_circle():
    imports = {path: {*map(module_of, names)} - {None} for path, (names, _) in USED.items()}
    assert Path("core/layout.py") in imports[Path("core/masks/base.py")]
    graphlib.TopologicalSorter(imports).prepare()  # Its CycleError lists the files.
    for path, (imported, chains) in USED.items():
        assert "typing.TYPE_CHECKING" not in imported | chains, path


def test_only_the_backend_folder_asks_which_backend_runs():
    names = {"backend.NAME", "keras.backend.backend", "keras.config.backend"}
    aliases = {"keras_attention.backend.NAME", "keras_attention.backend.compilation.BACKEND"}
    asking = []
    for path in (x for x in FILES if x.parent.name != "backend"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        in_messages = {x.value for x in nodes if isinstance(x, ast.FormattedValue)}
        used = {
            ast.unparse(x) for x in nodes if isinstance(x, ast.Attribute) and x not in in_messages
        }
        if used & names or USED[path.relative_to(PACKAGE)][0] & (names | aliases):
            asking.append(path.relative_to(PACKAGE).as_posix())
    assert asking == [], "Name the fact in backend/, as `backend.KEEPS_64_BITS` does."


def test_no_code_takes_a_public_class_for_a_users_by_its_module():
    # The `__module__` of `ka.MultiHeadAttention` has no dot. `is_from_this_package` knows that.
    assert [x for x in FILES if '"keras_attention."' in x.read_text(encoding="utf-8")] == []


def test_only_public_apis_are_used():
    private = ("keras.src", "tensorflow.python", "tf.python", "tf.__internal__", "jax._src")
    for path, (imported, chains) in USED.items():
        assert not [name for name in imported | chains if name.startswith(private)], path


def test_only_the_cudnn_kernel_imports_from_tensorflows_compiler():
    found = {path.as_posix() for path, name in IMPORTS if name.startswith("tensorflow.compiler")}
    assert found == {"backend/on_tensorflow_cudnn.py"}


def test_frameworks_are_imported_only_where_backends_differ():
    places = {
        "tensorflow": ("backend/", "text/", "serving/", "training/packed_rows.py"),
        "jax": ("backend/",),
        "torch": ("backend/", "convert/"),
    }
    anywhere = {"keras", "keras_attention", "numpy", *sys.stdlib_module_names}
    for path, name in IMPORTS:
        top = name.split(".")[0]
        is_allowed = top in anywhere or path.as_posix().startswith(places.get(top, ()))
        assert is_allowed, f"{path} imports {name}. An extra goes through `import_extra`."


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_model_runs_without_tensorflow_and_without_the_extras(backend):
    if importlib.util.find_spec(backend) is None:
        pytest.skip(f"needs {backend}")
    code = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "matplotlib", "huggingface_hub", "safetensors"]))
import numpy as np
import keras_attention as ka
print(tuple(ka.LanguageModel(11, 8, 2, 1)(np.array([[3, 4, 0]])).shape))
"""
    result = python(code, KERAS_BACKEND=backend)
    assert result.stdout.strip() == "(1, 3, 11)", result.stderr


@pytest.mark.parametrize(
    ("version", "legacy", "advice"),
    [("2.15.0", "0", "Found Keras 2.15.0"), ("3.13.0", "1", "Unset TF_USE_LEGACY_KERAS")],
)
def test_legacy_keras_gets_a_clear_error(version, legacy, advice):
    # A Keras with nothing but a version shows that the check comes before any use of it.
    code = f"""
import sys, types
sys.modules["keras"] = types.SimpleNamespace(__version__={version!r})
import keras_attention
"""
    error = python(code, TF_USE_LEGACY_KERAS=legacy).stderr.splitlines()[-1]
    assert error.startswith("ImportError: keras_attention needs Keras 3") and advice in error


def test_every_public_name_has_a_docstring_with_an_example():
    examples = doctest.DocTestParser().get_examples
    assert [name for name, x in public_objects().items() if not examples(x.__doc__ or "")] == []
