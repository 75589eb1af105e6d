"""Short summaries: aligned text in a terminal and a table in a notebook."""

import html
from typing import Any


class Summarised:
    """Gives a class both displays from its `_facts`."""

    def _facts(self) -> dict[str, Any]:
        raise NotImplementedError

    def _lines(self) -> list[tuple[str, str]]:
        return [
            (name, f"{fact:.7g}" if isinstance(fact, float) else str(fact))
            for name, fact in self._facts().items()
            if fact is not None
        ]

    def __repr__(self) -> str:
        lines = self._lines()
        width = max(len(name) for name, _ in lines)
        return "\n".join([type(self).__name__, *(f"  {n:<{width}}  {text}" for n, text in lines)])

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th style="text-align:left">{html.escape(name)}</th>'
            f'<td style="text-align:left">{html.escape(text)}</td></tr>'
            for name, text in self._lines()
        )
        # The classes stop MathJax from reading a label's dollar signs as mathematics.
        return (
            '<table class="tex2jax_ignore mathjax_ignore">'
            f"<caption>{type(self).__name__}</caption>{rows}</table>"
        )
