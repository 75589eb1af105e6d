"""What every layer stands on: copies, keys, labels, rows and memory limits."""

import gc
import resource
import weakref

import jax
import numpy as np
import pytest

import omle_jax as om
from omle_jax.base import memory
from omle_jax.base.arrays import replaced
from omle_jax.base.checks import check_key, check_memory


def coin(**labels):
    return om.POMDP([1], [[[1]]], [[0.5, 0.5]], **labels)


def test_a_replaced_module_is_freed():
    table = np.ones((1, 2)) / 2
    watched = weakref.ref(table)
    replaced(coin(), emission=table)
    del table
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_raw_keys_of_the_default_generator_are_keys(generator):
    with jax.default_prng_impl(generator):
        assert check_key(jax.random.PRNGKey(3)) == jax.random.key(3)
        with pytest.raises(ValueError, match="one JAX key"):
            check_key(np.zeros(3, np.uint32))


def test_labels_keep_their_types_through_jit():
    same = jax.jit(lambda model: model)
    for labels in ((0, 1), (False, True), (0.0, 1.0), ((0,), (1,)), ((False,), (True,))):
        for name in ("observation_labels", "state_labels", "action_labels"):
            given = labels if name == "observation_labels" else labels[:1]
            model = coin(**{name: given})
            back = same(model)
            assert repr((back.spaces, back.state_labels)) == repr(
                (model.spaces, model.state_labels)
            )


@pytest.mark.parametrize("third", [0.33333, 0.333333, 0.33335])
def test_rows_typed_with_few_digits_sum_to_one(third, tolerance):
    model = om.POMDP([third] * 3, [[[third] * 3] * 3], [[third] * 3] * 3)
    for table in (model.initial, model.transition, model.emission):
        np.testing.assert_allclose(table, 1 / 3, rtol=np.finfo(table.dtype).eps)


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/jobs/7", "jobs/memory.max"), ("4:memory:/jobs/7", "memory/memory.limit_in_bytes")],
)
def test_a_control_groups_limit_counts(line, file, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    for name, text in {"cgroup": line, "jobs/7/memory.max": "max", file: "200000000"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    check_memory("this", 1e8)
    with pytest.raises(ValueError, match="job is allowed 0.2 GB"):
        check_memory("this", 3e8)


def test_ulimit_counts(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (10**8, 10**8))
    with pytest.raises(ValueError, match="ulimit"):
        check_memory("this", 3e8)
