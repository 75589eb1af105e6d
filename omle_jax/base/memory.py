"""How much memory this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_PROCESS, _GROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")


def memory_limit() -> tuple[float, str]:
    """The tightest limit in bytes, and words that say whose it is."""
    if not hasattr(os, "sysconf"):
        return math.inf, "this machine has"
    page = os.sysconf("SC_PAGE_SIZE")
    machine = page * os.sysconf("SC_PHYS_PAGES"), "this machine has"
    return min(machine, *_process_limits(page), *_group_limits(), (math.inf, ""))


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
