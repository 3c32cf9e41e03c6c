"""Class-incremental learning, compared at equal bytes."""

from cilbench.api.data import describe_data
from cilbench.api.experiments import as_avalanche, load_model, plan, run
from cilbench.api.results import leaderboard, load, report
from cilbench.api.studies import clone, load_clone, probe, search
from cilbench.errors import InputError

__all__ = [
    "InputError",
    "as_avalanche",
    "clone",
    "describe_data",
    "leaderboard",
    "load",
    "load_clone",
    "load_model",
    "plan",
    "probe",
    "report",
    "run",
    "search",
]
