"""Simulate new data sets from a fit, to plan the study that follows a pilot."""

from mismeasure.regression.formula.encoded import Encoded


class PilotStudy:
    """Part of a regression's fit."""

    _encoded: Encoded
