"""Gradient logging for PyTorch and MXNet: `GradLogger(writer).attach(net)`."""

from gradlog.analysis.difference import diff
from gradlog.analysis.reader import read
from gradlog.capture.acting.actor import TrainingStopped
from gradlog.diagnosis.finding import Finding
from gradlog.logger import GradLogger
from gradlog.notices import GradlogWarning
from gradlog.probing import probe
from gradlog.testing import assert_trains

__all__ = [
    "Finding",
    "GradLogger",
    "GradlogWarning",
    "TrainingStopped",
    "assert_trains",
    "diff",
    "probe",
    "read",
]
__version__ = "0.2.0"
