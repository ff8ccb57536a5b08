"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import collections
import inspect

import pytest

import flax_embed as fe
from flax_embed._base.outputs import OUTPUTS
from flax_embed.hub.families import FAMILIES
from flax_embed.runner import plan, recipe, settings
from support import ROOT

PACKAGE = ROOT / "flax_embed"
MODULES = [path for path in sorted(PACKAGE.rglob("*.py")) if not path.name.startswith("__")]


def test_a_loose_module_is_public():
    assert {path.stem for path in MODULES if path.parent == PACKAGE} <= set(fe.__all__)


def test_no_two_modules_share_a_name():
    names = collections.Counter(path.stem for path in MODULES)
    assert [name for name, count in names.items() if count > 1] == []


def test_no_subpackage_hides_a_public_function():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert packages & set(fe.__all__) == {"ops", "optim", "positions"}


def strings_compared(path):
    """Yields the strings in each comparison, `match` case and test of a prefix or suffix."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        tests_affix = isinstance(node, ast.Call) and ast.unparse(node.func).endswith("swith")
        if tests_affix or isinstance(node, ast.Compare | ast.MatchValue):
            yield from (part.value for part in ast.walk(node) if isinstance(part, ast.Constant))


def test_nothing_compares_the_names_of_tasks():
    assert [path.name for path in MODULES if OUTPUTS.keys() & set(strings_compared(path))] == []


def test_only_the_hub_tests_a_family_s_name():
    families = FAMILIES.keys() - {"bert"}  # That is also an `arch`.
    outside = [path for path in MODULES if path.parent.name != "hub"]
    assert [path.name for path in outside if families & set(strings_compared(path))] == []
    for path in outside:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            assert not (isinstance(node, ast.Compare) and ".family" in ast.unparse(node)), path


@pytest.mark.parametrize("module", [settings, recipe, plan])
def test_settings_and_plans_are_typed(module):
    assert "Any" not in inspect.getsource(module)


def public_functions():
    for name in fe.__all__:
        member = getattr(fe, name)
        if inspect.isfunction(member):
            yield member
        elif inspect.ismodule(member):
            documented = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
            for inner, function in inspect.getmembers(member, inspect.isfunction):
                if inner[0] != "_" and (f"`{inner}" in documented or f".{inner}(" in documented):
                    yield function


def test_a_public_function_describes_its_arguments_and_has_an_example():
    def gaps(function):
        text, signature = inspect.getdoc(function) or "", inspect.signature(function)
        yield from (name for name in signature.parameters if f"{name}:" not in text)
        if signature.return_annotation is not None and not (
            "Returns:" in text or "Yields:" in text
        ):
            yield "Returns"
        if "Example" not in text:
            yield "Example"

    found = {function.__name__: list(gaps(function)) for function in public_functions()}
    assert len(found) > 60
    assert {name: missing for name, missing in found.items() if missing} == {}
