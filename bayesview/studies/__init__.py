"""Simulation studies, in which several observers answer the same trials."""

from bayesview.studies.results import Results
from bayesview.studies.study import Study
from bayesview.studies.tasks import Identification, SameDifferent, Task, Trials, log_posterior

__all__ = ["Identification", "Results", "SameDifferent", "Study", "Task", "Trials", "log_posterior"]
