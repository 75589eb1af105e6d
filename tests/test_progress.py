import inspect

import pytest

import omle_jax as om

TIGER = om.problems.tiger(horizon=3)


def test_a_long_call_shows_progress_when_asked_and_a_quick_one_does_not(capsys):
    assert om.plan(TIGER).value == om.plan(TIGER, progress=False).value == pytest.approx(2.72)
    assert capsys.readouterr() == ("", "")
    om.plan(TIGER, progress=True)
    assert "Planning" in capsys.readouterr().err


def test_the_argument_is_in_the_signature_and_is_checked():
    assert {"level", "progress"} <= set(inspect.signature(om.value_interval).parameters)
    with pytest.raises(ValueError, match="progress must be"):
        om.plan(TIGER, progress="yes")
