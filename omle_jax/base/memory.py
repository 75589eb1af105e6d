"""How much memory this process may use, on the host and on a device."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from omle_jax.base.arrays import device_for

Tree = TypeVar("Tree")

_PROCESS, _GROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")


def memory_limit() -> tuple[float, str]:
    """The tightest limit in bytes, and words that say whose it is."""
    if not hasattr(os, "sysconf"):
        return math.inf, "this machine has"
    page = os.sysconf("SC_PAGE_SIZE")
    machine = page * os.sysconf("SC_PHYS_PAGES"), "this machine has"
    return min(machine, *_process_limits(page), *_group_limits(), (math.inf, ""))


def within_memory(what: str, size: float, arguments: Tree) -> Tree:
    """The `arguments` of some work, which is refused if it needs more memory than its device has.

    `size` estimates the bytes of one run. Every `vmap` over the arguments multiplies it, and the
    devices of a sharded program share it. Under `jit` the check is made when the program is
    lowered, since only then is the device known, and only if the result is used.
    """
    arrays, rest = eqx.partition(arguments, lambda leaf: isinstance(leaf, jax.Array))
    leaves, structure = jax.tree.flatten(arrays)
    leaves = _within.bind(*leaves, what=what, size=float(size), runs=1)
    return eqx.combine(jax.tree.unflatten(structure, leaves), rest)


def _check(device: Any, devices: int, *, what: str, size: float, runs: int) -> None:
    if device.platform == "cpu":
        have, whose = memory_limit()
    else:
        have = (device.memory_stats() or {}).get("bytes_limit", math.inf)
        whose = f"JAX may use, of the {device.device_kind},"
    if (need := size * runs / devices) > have:
        mapped = f", in {runs:,} mapped runs," if runs > 1 else ""
        raise ValueError(
            f"{what}{mapped} needs about {need / 1e9:,.1f} GB{' a device' * (devices > 1)}, "
            f"and {whose} {have / 1e9:,.1f} GB"
        )


def _evaluated(*leaves: Any, **needs: Any) -> tuple:
    devices = max((len(x.devices()) for x in leaves if isinstance(x, jax.Array)), default=1)
    _check(device_for(leaves), devices, **needs)
    return leaves


def _lowered(context: Any, *leaves: Any, **needs: Any) -> tuple:
    module = context.module_context
    try:
        device = jax.local_devices(backend=module.platforms[0])[0]
    except RuntimeError:  # it is compiled for a device that this machine lacks
        return leaves
    if not module.lowering_parameters.for_export:
        _check(device, getattr(module.axis_context, "num_devices", 1), **needs)
    return leaves


def _mapped(leaves: Any, axes: Any, *, runs: int, **needs: Any) -> tuple:
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    return _within.bind(*leaves, runs=runs * size, **needs), axes


_within = Primitive("omle_within_memory")
_within.multiple_results = True
_within.def_impl(_evaluated)
_within.def_abstract_eval(lambda *leaves, **_: leaves)
mlir.register_lowering(_within, _lowered)
batching.primitive_batchers[_within] = _mapped
ad.primitive_jvps[_within] = lambda leaves, slopes, **needs: (
    _within.bind(*leaves, **needs),
    slopes,
)


def _process_limits(page: int) -> Iterator[tuple[float, str]]:
    """What `ulimit` leaves. JAX maps gigabytes that it never touches, and they count."""
    import resource

    for kind, flag, column in ((resource.RLIMIT_AS, "-v", 0), (resource.RLIMIT_DATA, "-d", 5)):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            with contextlib.suppress(OSError):
                limit -= page * int((_PROCESS / "statm").read_text().split()[column])
            yield max(limit, 0), f"this process's limit (ulimit {flag}) leaves"


def _group_limits() -> Iterator[tuple[float, str]]:
    """The limits of a container or a batch job: its control group's, and those above it."""
    groups = _PROCESS / "cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                limit = int((_GROUPS / controllers / folder / name).read_text())
                yield limit, "this container or job is allowed"
