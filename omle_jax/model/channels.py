"""Observations made of several columns."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

# Each channel's name and labels.
Channels = tuple[tuple[Hashable, Sequence[Hashable]], ...]

MAX_COMBINATIONS = 10_000


@dataclasses.dataclass(frozen=True)
class Combinations(Sequence[tuple[Hashable, ...]]):
    """Every tuple of one label from each channel, the last varying fastest.

    They are listed only on demand, and whatever needs more than the limit is refused here.
    """

    channels: Channels

    def __len__(self) -> int:
        count = math.prod(len(labels) for _, labels in self.channels)
        if count > MAX_COMBINATIONS:
            raise ValueError(
                f"this takes the channels jointly, but they have {count:,} combinations and the "
                f"limit is {MAX_COMBINATIONS:,}; use fewer columns or coarser bins"
            )
        return count

    def __iter__(self) -> Iterator[tuple[Hashable, ...]]:
        return itertools.islice(itertools.product(*dict(self.channels).values()), len(self))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self)[index]
        labels = dict(self.channels).values()
        places = np.unravel_index(range(len(self))[index], tuple(map(len, labels)))
        return tuple(own[place] for own, place in zip(labels, places, strict=True))
