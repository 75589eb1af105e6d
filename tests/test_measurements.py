"""Gaussian and Poisson channels and covariates, against hmmlearn and a forward pass written out."""

import itertools
import math

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import optimize, special, stats

import omle_jax as om
from omle_jax.model.emissions import KINDS, default_distribution

KEY = jax.random.key(0)
START, MOVE = np.array([0.6, 0.4]), np.array([[0.9, 0.1], [0.2, 0.8]])
MEAN, SCALE, RATE = np.array([0.0, 3.0]), np.array([1.0, 0.5]), np.array([2.0, 6.0])
MODEL = om.POMDP(START, [MOVE], {"x": om.Gaussian(MEAN, SCALE)})
ONE = {"episode": "id", "observation": "x"}


def drawn(seed, episodes=12, length=25, slope=0.0, first_slope=0.0):
    """A log whose `dose` drives the move out of its row, and whose `sex` drives the first state."""
    rng, rows = np.random.default_rng(seed), []
    for person in range(episodes):
        sex = rng.integers(2)
        state = int(rng.random() < special.expit(special.logit(START[1]) + first_slope * sex))
        for dose in rng.normal(size=length):
            x, n = rng.normal(MEAN[state], SCALE[state]), rng.poisson(RATE[state])
            rows.append((f"p{person}", x, n, 50 + 10 * dose, "fm"[sex], state))
            state = int(rng.random() < special.expit(special.logit(MOVE[state, 1]) + slope * dose))
    return pd.DataFrame(rows, columns=["id", "x", "n", "dose", "sex", "truth"])


LOG = drawn(0)
DATA = om.read_episodes(LOG, **ONE)


def forward(first, moves, logs):
    """One episode's log-likelihood and beliefs, from `[S]`, `[L, S, S]` and `[L + 1, S]`."""
    with np.errstate(divide="ignore"):
        mass = [np.log(first) + logs[0]]
        for move, seen in zip(np.log(moves), logs[1:], strict=True):
            mass.append(special.logsumexp(mass[-1][:, None] + move, 0) + seen)
    return special.logsumexp(mass[-1]), special.softmax(mass, 1)


@pytest.fixture(scope="module")
def fitted():
    return om.fit(DATA, states=2, key=KEY)


@pytest.mark.parametrize("name", KINDS)
def test_a_kind_agrees_with_scipy(name, tolerance):
    uniform = np.random.default_rng(0).random((2000, 1))
    sizes = np.array([0.01, 0.7, 12.5, 3e5])
    kind, peer = {
        "gaussian": (om.Gaussian(-sizes, sizes), stats.norm(-sizes, sizes)),
        "poisson": (om.Poisson(sizes), stats.poisson(sizes)),
    }[name]
    values, score = peer.ppf(uniform), getattr(peer, "logpdf" if name == "gaussian" else "logpmf")
    np.testing.assert_allclose(
        kind.sample(uniform),
        values,
        rtol=1e-5,
        atol=1e-2 * tolerance * sizes.max() if name == "gaussian" else 0,
    )
    np.testing.assert_allclose(kind.cdf(values), peer.cdf(values), atol=1e-5)
    for log_prob in (kind.log_prob, jax.jit(lambda values: kind.log_prob(values))):
        np.testing.assert_allclose(log_prob(values), score(values), atol=max(3 * tolerance, 1e-6))
    np.testing.assert_allclose(kind.at(kind.coordinates).mean, peer.mean(), rtol=tolerance)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:hmmlearn")
@pytest.mark.parametrize("name", KINDS)
def test_scores_beliefs_and_an_em_step_are_hmmlearns(name):
    from hmmlearn import hmm

    if name == "gaussian":
        peer = hmm.GaussianHMM(
            2, n_iter=1, init_params="", min_covar=0, covars_prior=0, covars_weight=0
        )
        peer.means_, peer.covars_, column = MEAN[:, None], SCALE[:, None] ** 2, "x"
        kind = om.Gaussian(MEAN, SCALE)
    else:
        peer, kind, column = hmm.PoissonHMM(2, n_iter=1, init_params=""), om.Poisson(RATE), "n"
        peer.lambdas_ = RATE[:, None]
    peer.startprob_, peer.transmat_ = START, MOVE
    given = LOG[[column]].to_numpy(), [25] * 12
    model = om.POMDP(START, [MOVE], kind)
    data = om.Episodes.from_sequences(given[0], lengths=given[1], distribution=name)
    assert om.log_likelihood(model, data).sum() == pytest.approx(peer.score(*given), rel=1e-5)
    decoded = om.decode(model, data, path=True)
    np.testing.assert_allclose(decoded[["p_0", "p_1"]], peer.predict_proba(*given), atol=1e-5)
    np.testing.assert_array_equal(decoded.state, peer.predict(*given))
    ours = om.fit(data, start=model, iterations=1, key=KEY).model
    peer.fit(*given)
    np.testing.assert_allclose(ours.transition[0], peer.transmat_, atol=1e-5)
    right = [peer.means_, peer.covars_**0.5] if name == "gaussian" else [peer.lambdas_]
    for own, theirs in zip(ours.emission["observation"].parameters.values(), right, strict=True):
        np.testing.assert_allclose(own, theirs.ravel(), atol=1e-4)


def everything(numbers, form):
    """A model with all kinds of channel and covariate, as a function of some of its numbers."""
    mean, scale, rate, slope, first_slope = numbers
    lead = (2,) * (form == "action")
    tables = {
        "x": om.Gaussian(mean * np.arange(2 * math.prod(lead)).reshape(*lead, 2), scale),
        "y": np.array([[[0.7, 0.3], [0.1, 0.9]], [[0.5, 0.5], [0.2, 0.8]]])[
            : 2 if lead else 1
        ].reshape(*lead, 2, 2),
        "n": om.Poisson(rate * np.arange(1, 1 + 2 * math.prod(lead)).reshape(*lead, 2)),
    }
    return om.POMDP(
        START,
        [MOVE, [[0.5, 0.5], [0, 1]]],
        tables,
        emission_given=form,
        first_emission={name: own[1] for name, own in tables.items()} if lead else None,
        slopes={
            "transition": {"dose": slope * np.array([[[0, 1], [0, -2]], [[0, 3], [0, 1]]])},
            "initial": {"sex": {"m": first_slope * np.array([0, 1]), "f": 0}, "dose": [0, 0.1]},
        },
        origin={"dose": 50},
    )


def written_out(numbers, form, log):
    """Each episode's score and beliefs under `everything`."""
    mean, scale, rate, slope, first_slope = numbers
    for _, rows in log.groupby("id"):
        taken, dose = rows.a.to_numpy()[:-1].astype(int), rows.dose.to_numpy() - 50
        block = np.append(1, taken)[:, None] * (form == "action")
        logs = np.nan_to_num(stats.norm.logpdf(rows[["x"]], mean * (2 * block + [0, 1]), scale))
        logs += np.nan_to_num(stats.poisson.logpmf(rows[["n"]], rate * (2 * block + [1, 2])))
        ones = np.array([[0.3, 0.9], [0.5, 0.8]])[block[:, 0]]
        logs += np.nan_to_num(stats.bernoulli.logpmf(rows[["y"]], ones))
        odds = (
            slope * np.array([[[0, 1], [0, -2]], [[0, 3], [0, 1]]])[taken] * dose[:-1, None, None]
        )
        moves = np.array([MOVE, [[0.5, 0.5], [0, 1]]])[taken] * np.exp(odds)
        first = START * np.exp([0, first_slope * (rows.sex.iloc[0] == "m") + 0.1 * dose[0]])
        yield forward(first / first.sum(), moves / moves.sum(2, keepdims=True), logs)


@pytest.mark.parametrize("form", ["state", "action"])
def test_mixed_channels_with_blanks_actions_and_covariates(form):
    rng, numbers = np.random.default_rng(1), np.array([1.5, 0.8, 2.0, 0.05, 0.7])
    log = (
        drawn(1, 4, 6)
        .drop(index=[1, 2, 3, 4, 5, 11, 16, 17])
        .assign(a=lambda t: t.truth, y=lambda t: t.n % 2)
    )
    log.loc[log.id != log.id.shift(-1), "a"] = np.nan
    log[["x", "n", "y"]] = log[["x", "n", "y"]].mask(rng.random((len(log), 3)) < 0.2)
    model = everything(numbers, form)
    data = om.read_episodes(
        log, episode="id", observation=["n", "y", "x"], action="a", observation_first=True,
        distribution={"n": "poisson", "x": "gaussian"},
        covariates={"transition": ["dose"], "initial": ["dose", "sex"]},
    )  # fmt: skip
    scores, beliefs = zip(*written_out(numbers, form, log), strict=True)
    np.testing.assert_allclose(om.log_likelihood(model, data), scores, rtol=1e-5)
    past = om.decode(model, data, given="past")
    np.testing.assert_allclose(past[["p_0", "p_1"]], np.concatenate(beliefs), atol=1e-5)
    slopes = jax.jit(jax.grad(lambda n, d: om.log_likelihood(everything(n, form), d).sum()))
    right = optimize.approx_fprime(numbers, lambda n: sum(s for s, _ in written_out(n, form, log)))
    np.testing.assert_allclose(slopes(numbers, data), right, rtol=1e-3, atol=1e-4)

    belief, last = None, None
    for row, right in zip(log[log.id == "p3"].to_dict("records"), beliefs[3], strict=True):
        seen, known = (
            {name: row[name] for name in "xyn"},
            {n: (last or row)[n] for n in ("dose", "sex")},
        )
        belief, last = (
            om.update_belief(model, belief, last and last["a"], seen, covariates=known),
            row,
        )
        np.testing.assert_allclose(belief, right, atol=1e-5)
    ahead = om.forecast(model, data, actions=[0]).iloc[3]
    at_last = model.at(known | {"dose": last["dose"]})
    arrived = belief @ np.asarray(at_last.transition[0])
    np.testing.assert_allclose(
        ahead[["x", "n", "p_y=1"]].astype(float),
        [1.5 * arrived[1], arrived @ [2, 4], arrived @ [0.3, 0.9]],
        rtol=1e-4,
    )


def test_a_fit_finds_the_regimes(fitted):
    model = om.align(fitted.model, MODEL)
    np.testing.assert_allclose(model.emission["x"].mean, MEAN, atol=0.2)
    np.testing.assert_allclose(model.emission["x"].scale, SCALE, atol=0.15)
    assert fitted.log_likelihood == pytest.approx(
        float(om.log_likelihood(model, DATA).sum()), abs=1e-3
    )
    assert (fitted.free_parameters, len(fitted.coefficients)) == (7, 0)
    assert "more states" not in fitted.status
    chex.assert_trees_all_close(fitted.family(), fitted.model, rtol=1e-5)
    means = om.predict(model, DATA)["x"]
    right = om.filter_beliefs(model, DATA)[:, :-1] @ model.transition[0] @ model.emission["x"].mean
    np.testing.assert_allclose(means[:, 1:], right, atol=1e-5)


@pytest.mark.parametrize(("unit", "offset"), [(1e-12, 0), (1e15, 0), (1, 1.7e9), (-1e-3, 4e4)])
def test_a_unit_and_an_offset_change_only_the_jacobian(fitted, unit, offset):
    data = om.read_episodes(
        LOG.assign(x=LOG.x * unit + offset), **ONE, distribution={"x": "gaussian"}
    )
    found, right = (
        om.fit(data, states=2, key=KEY),
        fitted.log_likelihood - len(LOG) * np.log(abs(unit)),
    )
    assert found.log_likelihood == pytest.approx(right, abs=2e-3)
    assert jax.jit(om.log_likelihood)(found.model, data).sum() == pytest.approx(right, rel=2e-6)
    means = np.sort((found.model.emission["x"].mean - offset) / unit)
    np.testing.assert_allclose(means, np.sort(fitted.model.emission["x"].mean), atol=1e-3)


def test_tied_readings_do_not_collapse_a_scale():
    found = om.fit(
        om.read_episodes(LOG.assign(x=LOG.x.where(LOG.truth == 0, 3.0)), **ONE), states=2, key=KEY
    )
    assert 0.005 < found.model.emission["x"].scale.min() < 0.05
    assert "all but equal" in found.status


def test_a_far_outlier_scores_finitely_though_only_an_unreachable_state_explains_it():
    model = om.POMDP([1, 0], [np.eye(2)], {"x": om.Gaussian([0, 500], 1)})
    data = om.read_episodes(LOG.assign(x=np.where(LOG.index == 3, 500, LOG.x)), **ONE)
    right = stats.norm.logpdf(data.measurements).sum((1, 2))
    np.testing.assert_allclose(om.log_likelihood(model, data), right, rtol=1e-5)
    np.testing.assert_allclose(om.filter_beliefs(model, data)[..., 0], 1, atol=1e-6)
    far = om.read_episodes(LOG.assign(x=np.where(LOG.index == 3, 1e30, LOG.x)), **ONE)
    assert np.isfinite(om.log_likelihood(MODEL, far)).all()
    assert np.isfinite(om.fit(far, states=2, key=KEY).log_likelihood)


def test_what_cannot_be_scored_names_its_subject():
    counts = om.POMDP(START, [MOVE], {"x": om.Poisson(RATE)})
    with pytest.raises(
        ValueError, match="episode 'p0', step 0: x is .*, which is not a whole number"
    ):
        om.log_likelihood(counts, DATA)
    with pytest.raises(ValueError, match=r"episode 'b', step 1: the reading -1 is not a whole"):
        om.Episodes.from_sequences([[1], [2, -1]], distribution="poisson", ids=["a", "b"])
    with pytest.raises(ValueError, match=r"scale\[1\] is 0; it must be positive"):
        om.Gaussian([0, 1], [1, 0])
    with pytest.raises(ValueError, match="needs the covariate 'dose'"):
        om.log_likelihood(
            om.POMDP(START, [MOVE], MODEL.emission, slopes={"initial": {"dose": 0}}), DATA
        )


def test_what_a_column_of_numbers_is_taken_for():
    rng = np.random.default_rng(0)
    assert default_distribution("x", rng.normal(size=8)) == "gaussian"
    assert default_distribution("x", rng.integers(1, 9, 100) / 2) == "categorical"
    assert default_distribution("x", rng.integers(300, size=20_000)) == "categorical"
    with pytest.raises(ValueError, match="distribution=.*bins="):
        default_distribution("x", rng.poisson(20, 100))


class Tied(eqx.Module):
    """Two regimes that share a scale, written in the readings' own large unit."""

    stay: jax.Array
    means: jax.Array
    log_scale: jax.Array

    def __call__(self):
        stay = jax.nn.sigmoid(self.stay)
        moves = jnp.array([[[stay, 1 - stay], [1 - stay, stay]]])
        return om.POMDP([0.5, 0.5], moves, {"x": om.Gaussian(self.means, jnp.exp(self.log_scale))})


def test_your_own_family_comes_back_fitted_and_has_intervals():
    def score(numbers):
        stay = special.expit(numbers[0])
        logs = stats.norm.logpdf(LOG[["x"]], numbers[1:3], np.exp(numbers[3])).reshape(12, 25, 2)
        mass, total = np.full((12, 2), 0.5), 0
        for step in np.exp(logs).swapaxes(0, 1):
            total += np.log((mass := mass * step).sum(1)).sum()
            mass = mass / mass.sum(1, keepdims=True) @ [[stay, 1 - stay], [1 - stay, stay]]
        return -total

    right = optimize.minimize(score, [1, 0, 3, 0])
    data = om.read_episodes(LOG.assign(x=1e5 * LOG.x), **ONE)
    family = Tied(jnp.array(1.0), jnp.array([0.0, 1e5]), jnp.array(9.0))
    found = om.fit(data, family=family, restarts=1, key=KEY)
    assert type(found.family) is Tied and found.free_parameters == 4
    np.testing.assert_allclose(found.family.means / 1e5, right.x[1:3], atol=2e-3)
    table = om.parameter_intervals(found.model, data, family=family)
    scales, stays = (
        table[table.parameter == "scale"],
        table[table.table == "transition"].iloc[[0, 3]],
    )
    assert np.ptp(scales.low) < 1 and np.ptp(stays.low) < 1e-6
    assert (table.note[table.table == "initial"] == "fixed").all()
    curvature = optimize.approx_fprime(
        right.x, lambda n: optimize.approx_fprime(n, score, 1e-5), 1e-4
    )
    means = table[table.parameter == "mean"]
    errors = np.sqrt(np.diag(np.linalg.inv(curvature)))[1:3]
    np.testing.assert_allclose((means.high - means.low) / 1e5, 2 * 1.96 * errors, rtol=0.03)


def test_known_parameters_stay_and_any_optimiser_serves(fitted):
    family = om.SoftmaxFamily(MODEL, known={"emission": {"x": [False, True]}})
    found = om.fit(DATA, family=family, key=KEY)
    np.testing.assert_allclose(found.model.emission["x"].scale, SCALE, rtol=1e-6)
    assert found.free_parameters == 5 and (found.model.emission["x"].mean != MEAN).all()
    climbed = om.fit(DATA, start=MODEL, optimizer=optax.adam(0.1), key=KEY)
    assert climbed.log_likelihood == pytest.approx(fitted.log_likelihood, abs=0.02)


def test_coefficients_are_logistic_regressions_where_the_states_are_plain():
    log = drawn(2, 120, 6, slope=1.0, first_slope=1.5).assign(
        x=lambda t: t.x + 50 * t.truth, same=7.0
    )
    named = {"transition": ["dose", "same"], "initial": ["sex"]}
    data = om.read_episodes(log, **ONE, covariates=named)
    start = om.POMDP(START, [MOVE], {"x": om.Gaussian([0, 50], 3)})
    found = om.fit(data, start=start, key=KEY)
    assert found.free_parameters == 7 + 2 + 1  # a covariate that never changes has no slope
    table, later = found.coefficients, log.groupby("id").truth.shift(-1)
    assert list(table) == ["table", "state", "to", "covariate", "estimate", "low", "high"]
    first = log.groupby("id").head(1)
    cases = [(table.table == "initial", first.sex == "m", first.truth, "sex=m")]
    for state in (0, 1):
        rows = (log.truth == state) & later.notna()
        cases.append((table.state == state, log.dose[rows], later[rows], "dose"))
    for rows, values, outcomes, name in cases:
        design, right = np.column_stack([np.ones(len(values)), values]), np.zeros(2)
        for _ in range(20):
            chance = special.expit(design @ right)
            information = (design.T * chance * (1 - chance)) @ design
            right += np.linalg.solve(information, design.T @ (outcomes - chance))
        own = table[rows]
        assert own.covariate.tolist() == ["intercept", name] and (own.to == 1).all()
        np.testing.assert_allclose(own.estimate, right, rtol=1e-3)
        errors = np.sqrt(np.diag(np.linalg.inv(information)))
        np.testing.assert_allclose(own.high - own.low, 2 * 1.96 * errors, rtol=0.06)


def test_an_outcome_that_never_occurs_does_not_fix_its_coefficients():
    log = drawn(2, 120, 6, slope=1.0, first_slope=1.5)
    log = log.assign(x=log.x + 50 * log.truth, same=7.0)
    named = {"transition": ["dose", "same"], "initial": ["sex"]}
    start = om.POMDP(START, [MOVE], {"x": om.Gaussian([0, 50], 3)})
    first = ~log.id.duplicated()
    for never in (first, first & (log.sex == "f")):  # No one starts in state 1, or no woman does.
        other = log.assign(x=log.x.mask(never & (log.truth == 1), 0.0))
        found = om.fit(om.read_episodes(other, **ONE, covariates=named), start=start, key=KEY)
        widths = found.coefficients.eval("high - low")
        assert (widths[:2] > 40).all()
        assert (widths[2:] < [5, 0.1, 5, 0.1]).all()  # The moves are as well known as ever.
    slopes = {"transition": {"dose": [0, 0.1]}}
    one_way = om.POMDP(START, [[MOVE[0], [0, 1]]], start.emission, slopes=slopes)
    kept = log.assign(x=log.x + 50 * (log.groupby("id").truth.cummax() - log.truth))
    data = om.read_episodes(kept, **ONE, covariates=["dose"])
    assert om.fit(data, start=one_way, key=KEY).coefficients.state.tolist() == [0, 0]


def test_the_published_fits(public_data):
    speed = om.read_episodes(
        public_data / "logs/speed.csv",
        episode="series",
        observation=["rt", "corr"],
        covariates=["Pacc"],
    )
    found = om.fit(speed, states=2, key=KEY)
    assert found.log_likelihood == pytest.approx(-248.972, abs=0.01)
    slopes = found.coefficients.query("covariate == 'Pacc'").estimate
    np.testing.assert_allclose(np.sort(abs(slopes)), [9.12, 15.81], atol=0.01)
    quakes = om.read_episodes(
        public_data / "logs/earthquakes.csv", observation="n", distribution={"n": "poisson"}
    )
    found = om.fit(quakes, key=KEY)
    assert found.log_likelihood == pytest.approx(-341.879, abs=0.01)
    np.testing.assert_allclose(np.sort(found.model.emission["n"].rate), [15.42, 26.02], atol=0.01)


def test_a_plan_takes_the_reading_itself():
    guess = om.POMDP(
        [0.5, 0.5], [np.eye(2)] * 2, om.Gaussian([100, 102], 1), hidden_reward=np.eye(2), horizon=1
    )
    planned = om.plan(guess)
    assert stats.norm.cdf(1) - 2e-3 < planned.value <= stats.norm.cdf(1) + 1e-6
    assert [planned.policy.act(planned.policy.start(), x)[0] for x in (-1e9, 100.8, 101.2)] == [
        0,
        0,
        1,
    ]
    assert "of the best that sees the readings in the same bins" in planned.status
    # In another model the policy keeps its own bins.
    other = om.POMDP(
        [0.5, 0.5], [np.eye(2)] * 2, om.Gaussian([99, 103], 1), hidden_reward=np.eye(2)
    )
    assert om.evaluate(other, planned.policy) == pytest.approx(stats.norm.cdf(2), abs=2e-3)
    assert om.plan(guess, bins=1).value == pytest.approx(0.5)


def test_readings_pay_and_covariates_are_held():
    model = om.POMDP(
        START, [MOVE], {"x": om.Gaussian(MEAN, SCALE), "n": om.Poisson(RATE)},
        slopes={"transition": {"dose": [0, 1]}},
    )  # fmt: skip
    task = {"horizon": 3, "reward": {"x": 2.0, "n": -1.0}}
    with pytest.raises(ValueError, match=r"covariates \['dose'\], and needs"):
        om.plan(model, **task)
    moves = special.softmax(np.log(MOVE) + [0, 0.5], 1)
    right = sum(START @ np.linalg.matrix_power(moves, n) for n in range(4)) @ (2 * MEAN - RATE)
    planned = om.plan(model, **task, covariates={"dose": 0.5}, bins=2)
    assert planned.value == pytest.approx(right, rel=1e-5)
    assert om.evaluate(model, planned.policy, **task, covariates={"dose": 0.5}) == pytest.approx(
        right, rel=1e-5
    )
    shares = om.stationary(model, covariates={"dose": 0.5})
    np.testing.assert_allclose(shares @ moves, shares, atol=1e-6)


def test_a_learner_is_paid_the_readings_themselves():
    model = om.POMDP([1], [[[1]]] * 2, om.Gaussian([[0], [3]], 1), 1.0, 1, emission_given="action")
    run = om.learn(model, om.OMLE(), episodes=12, key=KEY)
    assert len(np.unique(run.data.rewards)) == 12


def test_the_value_of_readings_has_the_likelihood_ratio_interval():
    values = np.random.default_rng(0).normal(500, 40, 60)
    data = om.Episodes.from_sequences(
        [[np.nan, value] for value in values], distribution="gaussian"
    )
    policy = om.Policy.uniform(data.spaces, 1)
    found = om.value_interval(data, policy, states=1, reward={"observation": 1.0}, key=KEY)
    half = values.std() * math.sqrt(math.expm1(stats.chi2.ppf(0.95, 1) / 60))
    np.testing.assert_allclose(
        [found.low, found.high], values.mean() + [-half, half], atol=0.03 * half
    )


def test_align_moves_measurements_and_slopes_and_takes_the_names():
    def model(order, **names):
        moves, slopes = (np.array(t)[np.ix_(order, order)] for t in (MOVE, [[0, 1], [2, 3]]))
        kind = om.Gaussian(MEAN[order], SCALE[order])
        return om.POMDP(
            START[order], [moves], {"x": kind}, slopes={"transition": {"d": slopes}}, **names
        )

    named = model([0, 1], state_labels=["calm", "wild"])
    for order in itertools.permutations(range(2)):
        chex.assert_trees_all_close(om.align(model(list(order)), named), named)
