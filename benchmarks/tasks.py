"""Gymnasium tasks that need memory or deep exploration, each with its known scale of returns."""

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete


class DeepSea(gymnasium.Env):
    """Osband et al.'s: only going right in every row pays 1, and each step right costs a little."""

    def __init__(self, seed, size=20):
        self.horizon, self.low, self.high = size, -0.005, 0.99
        self.observation_space, self.action_space = Discrete(size * size + 1), Discrete(2)
        self.right = np.random.default_rng(seed).integers(2, size=(size, size))

    def reset(self, *, seed=None, options=None):
        self.row = self.column = 0
        return 0, {}

    def step(self, action):
        size, goes = self.horizon, action == self.right[self.row, self.column]
        reward = float(goes and self.column == size - 1) - goes * 0.01 / size
        self.row, self.column = self.row + 1, min(max(self.column + 2 * goes - 1, 0), size - 1)
        return min(self.row * size + self.column, size * size), reward, self.row == size, False, {}


class Lights(gymnasium.Env):
    """A cue, a corridor and a question, beside two lights of eight colours that mean nothing."""

    observation_space, action_space = MultiDiscrete([5, 8, 8]), Discrete(3)
    horizon, low, high = 6, -1 / 3, 1

    def __init__(self, seed):
        self.answers = np.random.default_rng(seed).permutation(3)

    def shown(self, part):
        return np.array([part, *self.np_random.integers(8, size=2)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(3), 0
        return self.shown(self.cue), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.horizon
        reward = over * (2.0 * (action == self.answers[self.cue]) - 1)
        return self.shown(3 + (self.time == self.horizon - 1)), reward, over, False, {}


class Weather(gymnasium.Env):
    """A hidden season, seen through noise, decides which of three crops pays. Pay is Gaussian."""

    observation_space = action_space = Discrete(3)
    # The upper end is what an agent that filters the season exactly earns.
    horizon, low = 15, 5

    def __init__(self, seed):
        self.crops, rng = np.random.default_rng(seed).permutation(3), np.random.default_rng(0)
        self.moves, self.signs = (keep * np.eye(3) + (1 - keep) / 3 for keep in (0.85, 0.55))
        season, belief, self.high = rng.integers(3, size=20_000), np.full((20_000, 3), 1 / 3), 0
        for _ in range(self.horizon):
            seen = np.where(rng.random(20_000) < 0.55, season, rng.integers(3, size=20_000))
            belief = belief * self.signs[seen]
            guess = belief.argmax(1)
            self.high += np.mean(guess == season)
            paid = (guess == season) + 0.5 * rng.normal(size=20_000)
            belief *= np.exp(-2 * (paid[:, None] - np.eye(3)[guess]) ** 2)
            belief = belief / belief.sum(1, keepdims=True) @ self.moves
            season = np.where(rng.random(20_000) < 0.85, season, rng.integers(3, size=20_000))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.season = self.np_random.integers(3)
        return self.np_random.choice(3, p=self.signs[self.season]), {}

    def step(self, action):
        reward = (action == self.crops[self.season]) + 0.5 * self.np_random.normal()
        self.season = self.np_random.choice(3, p=self.moves[self.season])
        return self.np_random.choice(3, p=self.signs[self.season]), reward, False, False, {}
