"""The flags that several commands share."""

import enum
from typing import Annotated, Any

import typer


class Form(enum.StrEnum):
    """What an emission may depend on."""

    state = "state"
    action = "action"
    move = "move"


def flag(metavar: str, text: str, *names: str, **limits: Any) -> Any:
    """An option that takes a value."""
    return typer.Option(*names, metavar=metavar, help=text, **limits)


def switch(name: str, text: str) -> Any:
    """An option that is on or off."""
    return typer.Option(name, help=text, show_default=False)


Discount = Annotated[float | None, flag("X", "From 0 to 1. Left out, the model's own, or 1.")]
Rewards = Annotated[
    list[str] | None, flag("LABEL=X", "An observation's reward; others pay 0. Repeatable.")
]
Costs = Annotated[
    list[str] | None, flag("ACTION=X", "What an action costs; others cost 0. Repeatable.")
]
Given = Annotated[Form | None, typer.Option(help="What an observation may depend on.")]
Seed = Annotated[int, flag("N", "Seeds all that is random.", min=0, max=2**32 - 1)]
Quiet = Annotated[bool, switch("--quiet", "Show no progress.")]
Json = Annotated[bool, switch("--json", "Print the result as one JSON object.")]
MODEL_HELP = "A built-in name, a .POMDP file, a saved model, or the folder of a fit or a run."
