"""Checks that a model's tables agree in their sizes."""

from typing import Any


class Shapes:
    """The sizes seen so far, against which each further table is checked."""

    def __init__(self, horizon: int | None) -> None:
        self.horizon = horizon
        self.sizes: dict[str, int] = {}

    def check(
        self,
        name: str,
        table: Any,
        axes: str,
        extra_steps: int | None = None,
        broadcast: bool = False,
    ) -> None:
        """Refuse a table that lacks these `axes`, one letter each.

        Unless `extra_steps` is None it may have a step axis in front, that much longer than the
        horizon. With `broadcast`, any axis may have size 1.
        """
        shape = table.shape
        fits = len(shape) == len(axes) or (len(shape) == len(axes) + 1 and extra_steps is not None)
        fits = fits and 0 not in shape
        if fits and len(shape) > len(axes):
            actions = shape[0] - (extra_steps or 0)
            self.horizon = self.horizon or actions or None
            fits = actions == self.horizon
        for axis, size in zip(axes, shape[-len(axes) :], strict=False) if fits else ():
            fits &= (broadcast and size == 1) or self.sizes.setdefault(axis, size) == size
        if not fits:
            forms = [", ".join(axes)]
            if extra_steps is not None:
                forms.append(("horizon + 1, " if extra_steps else "horizon, ") + forms[0])
            known = {axis: size for axis, size in self.sizes.items() if axis in axes}
            if self.horizon and extra_steps is not None:
                known["horizon"] = self.horizon
            raise ValueError(
                f"{name} has shape {list(shape)}, but must be "
                + " or ".join(f"[{form}]" for form in forms)
                + (" with " if known else "")
                + ", ".join(f"{axis} = {size}" for axis, size in known.items())
            )
