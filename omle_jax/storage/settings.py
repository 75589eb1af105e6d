"""What a run was started with, as short texts by name, so that a resume can say what differs."""

import dataclasses
import functools
import hashlib
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any

import jax
import numpy as np

from omle_jax.base.arrays import float_type, replaced
from omle_jax.base.draws import seed_of
from omle_jax.environments.jax_env import JaxEnv
from omle_jax.inference.sharding import spans_processes
from omle_jax.model.pomdp import POMDP
from omle_jax.model.task import Task

Settings = dict[str, str]
# What an object was made from, by name.
Fields = Callable[[Any], dict[str, Any]]

_DEEPEST = 8  # a user's object may refer to itself
_LONGEST = 60
# Wrappers that only watch an environment.
_PASSIVE = ("OrderEnforcing", "PassiveEnvChecker", "Record", "Render", "HumanRendering")
# What a function holds, or an environment keeps, that is taken for a setting and not for its state.
_FIXED = numbers.Number, str, tuple, np.ndarray, jax.Array


def made_from(value: Any) -> dict[str, Any]:
    """What an object was made from, leaving out whatever it has noted since."""
    if inspect.isfunction(value):
        held, read = inspect.getclosurevars(value)[:2]
        return {
            "code": value.__code__,
            "defaults": value.__defaults__,
            "closure": {k: v for k, v in held.items() if isinstance(v, (*_FIXED, FunctionType))},
            "globals": {k: v for k, v in read.items() if isinstance(v, _FIXED)},
        }
    if inspect.iscode(value):
        return {"code": value.co_code, "constants": value.co_consts, "names": value.co_names}
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.init]
    else:
        names = list(inspect.signature(type(value).__init__).parameters)[1:]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def set_fields(value: Any) -> dict[str, Any]:
    """Those that are set, so that a class can gain a field without changing any checksum."""
    return {name: item for name, item in made_from(value).items() if item is not None}


def run_settings(
    env: Any, learner: Any, task: Task, key: Any, earlier: Any = None, fields: Fields = set_fields
) -> Settings:
    """All but the budget that decides a run's result. A Gymnasium environment is not an id."""
    text = functools.partial(_text, fields=fields)
    given = {
        "horizon": task.horizon,
        "discount": task.discount,
        "observations": task.spaces.observations,
        "actions": task.spaces.actions,
        "reward": task.reward,
        "reward_values": task.spaces.rewards,
        "cost": task.cost,
        "data": earlier and [earlier.rows(), earlier.steps, earlier.spaces.observations],
        "key (the seed)": seed_of(key),
        "precision": float_type().name,
        "processes": jax.process_count() if spans_processes(task.mesh) else 1,
    }
    pairs = [*_environment(env, text), *_learner("learner", learner, _DEEPEST, fields)]
    return dict(pairs) | {name: text(value) for name, value in given.items()}


def differences(saved: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """One phrase for each setting that both have, and that differs. Another learner's own
    settings are not listed."""
    changed = [name for name in now if name in saved and saved[name] != now[name]]
    return [
        f"{name} was {saved[name]} and is now {now[name]}"
        for name in changed
        if not any(name.startswith(f"{owner}.") for owner in changed)
    ]


def _environment(env: Any, text: Callable[[Any], str]) -> Iterator[tuple[str, str]]:
    if isinstance(env, POMDP):
        yield "environment", text(replaced(env, horizon=None, discount=None))
    elif isinstance(env, JaxEnv):
        yield "environment", text(env)
        # Only this shows all that its functions read, but each release of JAX writes it anew.
        yield f"environment.program (JAX {jax.__version__})", _program(env)
    else:
        yield from _gymnasium(env, text)


def _program(env: JaxEnv) -> str:
    def first_step(key: jax.Array, action: jax.Array) -> Any:
        first = env.reset(key)
        return first, env.step(key, first.state, action)

    traced = jax.jit(first_step).trace(jax.eval_shape(jax.random.key, 0), np.int32(0))
    return f"that {_checksum(traced.lower(lowering_platforms=('cpu',)).as_text().encode())}"


def _gymnasium(env: Any, text: Callable[[Any], str]) -> Iterator[tuple[str, str]]:
    import gymnasium

    from omle_jax.environments.gym import wrapper_stacks

    bare, spec = env.unwrapped, env.unwrapped.spec
    if spec is not None:
        registered = gymnasium.registry[spec.id].kwargs if spec.id in gymnasium.registry else {}
        chosen = [
            f"{name}={text(value)}"
            for name, value in sorted(spec.kwargs.items())
            if text(value) != text(registered.get(name)) and name != "render_mode"
        ]
        yield "environment", " ".join([spec.id, *chosen])
    elif isinstance(model := getattr(bare, "model", None), POMDP):
        yield from _environment(model, text)
    else:
        yield "environment", type(bare).__name__
        yield from _kept("environment", getattr(bare, "envs", [bare])[0].unwrapped, text)

    def described(wrapper: Any) -> str:
        # Gymnasium's own wrappers keep their arguments here.
        given = vars(wrapper).get("_saved_kwargs", {})
        texts = [f"{name}={text(given[name])}" for name in sorted(given)]
        return f"{type(wrapper).__name__}({', '.join(texts)})"

    stacks = [
        [one for one in stack if not type(one).__name__.startswith(_PASSIVE)]
        for stack in wrapper_stacks(env)
    ]
    texts = (", ".join(map(described, stack)) for stack in stacks)
    yield "environment's wrapping", " or ".join(dict.fromkeys(texts)) or "none"
    for one in (one for one in stacks[0] if "_saved_kwargs" not in vars(one)):
        yield from _kept(f"environment's wrapping.{type(one).__name__}", one, text)


def _kept(owner: str, thing: Any, text: Callable[[Any], str]) -> Iterator[tuple[str, str]]:
    """The constructor's arguments that are settings. An empty list is a log, which a run fills."""
    for name, value in made_from(thing).items():
        is_table = isinstance(value, list | dict) and value
        if name != "render_mode" and (isinstance(value, _FIXED) or is_table):
            yield f"{owner}.{name}", text(value)


def _learner(name: str, value: Any, depth: int, fields: Fields) -> Iterator[tuple[str, str]]:
    """A learner's class and then each of its settings."""
    if depth and hasattr(value, "propose"):
        yield name, type(value).__name__
        for field, setting in made_from(value).items():
            yield from _learner(f"{name}.{field}", setting, depth - 1, fields)
    else:
        yield name, _text(value, depth, fields)


def _text(value: Any, depth: int = _DEEPEST, fields: Fields = set_fields) -> str:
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
        parts = [_text(item, depth - 1, fields) for item in value]
        name, text = "list", ", ".join(parts if isinstance(value, list | tuple) else sorted(parts))
        text = f"[{text}]"
    else:
        pairs = (value if isinstance(value, Mapping) else fields(value)).items()
        parts = [": ".join(_text(part, depth - 1, fields) for part in pair) for pair in pairs]
        text = f"{name}({', '.join(sorted(parts))})"
    return text if len(text) <= _LONGEST else f"{name} {_checksum(text.encode())}"


def _checksum(content: bytes) -> str:
    return f"with checksum {hashlib.sha256(content).hexdigest()[:10]}"
