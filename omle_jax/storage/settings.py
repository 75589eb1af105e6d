"""What a run was started with, as short texts by name, so that a resume can say what differs."""

import dataclasses
import functools
import hashlib
import inspect
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from omle_jax.base.arrays import float_type, replaced
from omle_jax.base.keys import seed_of
from omle_jax.environments.jax_env import JaxEnv
from omle_jax.inference.sharding import spans_processes
from omle_jax.model.pomdp import POMDP
from omle_jax.model.task import Task

Settings = dict[str, str]

_DEEPEST = 8  # a user's object may refer to itself
_LONGEST = 60
# Fields that the first release lacked count only when set, so that its checksums still match.
_LATER_FIELDS = {"cost", "first_unseen", "channels", "open_observations", "open_rewards"}
_LATER_FIELDS |= {"covariates", "effects"}
# Wrappers that only watch an environment.
_PASSIVE = ("OrderEnforcing", "PassiveEnvChecker", "Record", "Render", "HumanRendering")


def run_settings(env: Any, learner: Any, task: Task, key: Any) -> Settings:
    """Everything that decides a run's result. A Gymnasium environment is made, and not an id."""
    given = {
        "learner": learner,
        "episodes": task.episodes,
        "horizon": task.horizon,
        "discount": task.discount,
        "observations": task.spaces.observations,
        "actions": task.spaces.actions,
        "reward": task.reward,
        "reward_values": task.spaces.rewards,
        "cost": task.cost,
        "key (the seed)": seed_of(key),
        "precision": float_type().name,
        "processes": jax.process_count() if spans_processes(task.mesh) else 1,
    }
    pairs = [pair for name, value in given.items() for pair in _described(name, value, _DEEPEST)]
    return {"environment": _environment(env), **_wrappers(env), **dict(pairs)}


def differences(saved: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """One phrase for each setting that differs. Another learner's own settings are not listed."""
    changed = [name for name in now if name in saved and saved[name] != now[name]]
    return [
        f"{name} was {saved[name]} and is now {now[name]}"
        for name in changed
        if not any(name.startswith(f"{owner}.") for owner in changed)
    ]


def _environment(env: Any) -> str:
    if isinstance(env, POMDP):
        return _text(replaced(env, horizon=None, discount=None), _DEEPEST)
    if isinstance(env, JaxEnv):
        return _text(env, _DEEPEST)
    import gymnasium

    bare, spec = env.unwrapped, env.unwrapped.spec
    if spec is None:
        model = getattr(bare, "model", None)
        return _environment(model) if isinstance(model, POMDP) else type(bare).__name__
    registered = gymnasium.registry[spec.id].kwargs if spec.id in gymnasium.registry else {}
    chosen = [
        f"{name}={text}"
        for name, value in sorted(spec.kwargs.items())
        if (text := _text(value, _DEEPEST)) != _text(registered.get(name), _DEEPEST)
        and name != "render_mode"
    ]
    return " ".join([spec.id, *chosen])


def _wrappers(env: Any) -> Settings:
    if isinstance(env, POMDP | JaxEnv):
        return {}
    from omle_jax.environments.gym_wrappers import wrapper_stacks

    def described(wrapper: Any) -> str:
        # Gymnasium's own wrappers keep their arguments here. Another's attributes may be its state.
        given = vars(wrapper).get("_saved_kwargs", {})
        texts = [f"{name}={_text(given[name], _DEEPEST)}" for name in sorted(given)]
        return f"{type(wrapper).__name__}({', '.join(texts)})"

    stacks = [
        ", ".join(described(one) for one in stack if not type(one).__name__.startswith(_PASSIVE))
        for stack in wrapper_stacks(env)
    ]
    return {"environment's wrapping": " or ".join(dict.fromkeys(stacks)) or "none"}


def _described(name: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    """A learner's class and then each of its settings; anything else as one text."""
    if depth and hasattr(value, "propose"):
        yield name, type(value).__name__
        for field, setting in _arguments(value).items():
            yield from _described(f"{name}.{field}", setting, depth - 1)
    else:
        yield name, _text(value, depth)


def _text(value: Any, depth: int) -> str:
    """A text that is the same in every process for equal values. A long one becomes a checksum."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        if value.size > _LONGEST and value.dtype.kind != "O":
            return f"an array {list(value.shape)} {_checksum(np.asarray(value).tobytes())}"
        value = value.tolist()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, numbers.Number | str | bytes | range):
        return repr(value)
    name = getattr(value, "__name__", type(value).__name__)
    if not depth or isinstance(value, type) or inspect.ismodule(value):
        return str(name)
    if isinstance(value, list | tuple | set | frozenset):
        parts = [_text(item, depth - 1) for item in value]
        name, text = "list", ", ".join(parts if isinstance(value, list | tuple) else sorted(parts))
        text = f"[{text}]"
    else:
        fields = value if isinstance(value, Mapping) else _arguments(value)
        parts = [f"{_text(k, depth - 1)}: {_text(v, depth - 1)}" for k, v in fields.items()]
        text = f"{name}({', '.join(sorted(parts))})"
    return text if len(text) <= _LONGEST else f"{name} {_checksum(text.encode())}"


def _arguments(value: Any) -> dict[str, Any]:
    """What an object was made from, leaving out whatever it has noted since."""
    if inspect.isfunction(value):
        held = inspect.getclosurevars(value).nonlocals
        fixed = {name: item for name, item in held.items() if isinstance(item, numbers.Number)}
        return {"code": value.__code__, "defaults": value.__defaults__, "closure": fixed}
    if inspect.iscode(value):
        return {"code": value.co_code, "constants": value.co_consts, "names": value.co_names}
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.init]
    else:
        names = list(inspect.signature(type(value).__init__).parameters)[1:]
    found = {name: getattr(value, name) for name in names if hasattr(value, name)}
    unset = {name for name in _LATER_FIELDS if found.get(name) is None or found[name] is False}
    return {name: item for name, item in found.items() if name not in unset}


def _checksum(content: bytes) -> str:
    return f"with checksum {hashlib.sha256(content).hexdigest()[:10]}"
