"""The public names are documented, and importing them has no side effects."""

import dataclasses
import inspect
import operator
import re
import subprocess
import sys
from pathlib import Path

import pytest

import omle_jax as om
from omle_jax.base.display import Summarised

API = (Path(__file__).resolve().parents[1] / "docs/api.md").read_text("utf-8")
LISTED = set(re.findall(r"`om\.([\w.]+)`", API))
PACKAGES = [name for name in om.__all__ if inspect.ismodule(getattr(om, name))]
NAMES = [name for name in om.__all__ if name not in PACKAGES] + [
    f"{package}.{name}" for package in PACKAGES for name in getattr(om, package).__all__
]
PUBLIC = {name: operator.attrgetter(name)(om) for name in NAMES}
RESULTS = [kind for kind in Summarised.__subclasses__() if kind not in PUBLIC.values()]

NO_SIDE_EFFECTS = """
import os, sys
import omle_jax as om

heavy = {"jax", "numpy", "pandas", "matplotlib", "gymnasium", "scipy"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)

import jax, matplotlib, numpy

def settings():
    plotting = {key: matplotlib.rcParams[key] for key in matplotlib.rcParams if key != "backend"}
    return dict(jax.config.values), plotting, numpy.geterr(), dict(os.environ)

before = settings()
for name in om.__all__:
    getattr(om, name)
for old, new in zip(before, settings()):
    assert old == new, [key for key in old | new if old.get(key) != new.get(key)]

# This is refused once a device is in use, as joining several hosts would be.
jax.config.update("jax_num_cpu_devices", 3)
assert jax.device_count("cpu") == 3
"""


def has_docstring(thing):
    # A dataclass without one is given its signature.
    return bool(thing.__doc__) and not thing.__doc__.startswith(f"{thing.__name__}(")


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_has_a_docstring_and_is_listed(name):
    thing = PUBLIC[name]
    assert has_docstring(thing)
    assert name in LISTED
    for member, value in vars(thing).items() if inspect.isclass(thing) else ():
        if not member.startswith("_") and (inspect.isroutine(value) or isinstance(value, property)):
            assert inspect.getdoc(getattr(thing, member)), member


@pytest.mark.parametrize("kind", RESULTS, ids=lambda kind: kind.__name__)
def test_a_result_has_a_docstring_and_its_fields_are_listed(kind):
    assert has_docstring(kind)
    (row,) = re.findall(rf"^\| `{kind.__name__}` \|.*", API, re.MULTILINE)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = [field.name for field in fields if not field.name.startswith("_")]
    assert not [name for name in names if f"`{name}`" not in row]


def test_every_listed_name_exists():
    for name in LISTED:
        assert callable(operator.attrgetter(name)(om))


def test_importing_loads_no_jax_and_changes_no_setting():
    result = subprocess.run([sys.executable, "-c", NO_SIDE_EFFECTS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
