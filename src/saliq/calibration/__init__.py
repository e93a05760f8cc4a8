"""Turns text, conversations, files and data sets into the rows of tokens that a model is shown."""

from saliq.calibration.preparation import Calibration, prepare
from saliq.calibration.readers.decoding import read_text
from saliq.calibration.sources import CalibrationData

__all__ = ["Calibration", "CalibrationData", "prepare", "read_text"]
