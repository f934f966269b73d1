"""A distribution of the user's own, given as a prior."""

import jax
import pytest
from helpers import linear_data
from numpyro import distributions as dist

import mismeasure as mm

CENTRE = 0.0


class Tight(dist.Distribution):
    support = dist.constraints.real

    def log_prob(self, value):
        return jax.jit(tight)(value)


def tight(value):
    return -(((value - CENTRE) / 1e-3) ** 2) / 2


def test_a_prior_follows_the_variables_that_it_reads(monkeypatch):
    prior = Tight()
    for centre in (0.2, 0.6):
        monkeypatch.setitem(globals(), "CENTRE", centre)
        fit = mm.fit("y ~ z", linear_data(), priors={"z": prior})
        assert fit.summary()["estimate"]["z"] == pytest.approx(centre, abs=1e-3)
