"""Planning anew the run that a stored record describes."""

from cilbench.planning.jobs import make_jobs
from cilbench.planning.planner import make_plan
from cilbench.runtime.device import Hardware
from cilbench.suites.loader import load_suite


def plan_record(record, data, directory, **overrides):
    """Return the record of a new job with the settings of `record`, on the data set `data`.

    The suite file is written into `directory`. `overrides` are further suite keys.
    """
    protocol = record.protocol
    codec, _, quality = protocol.exemplars.partition("-")
    settings = protocol.model_dump(include={"tasks", "class_order", "accounting", "recipe", "weights"})
    settings |= protocol.overrides | {"validation": protocol.validation or None, "data": data}
    settings |= {
        "exemplars": codec,
        "quality": int(quality) if quality else None,
        "backbone": record.backbone,
    }
    settings |= {
        "seed": record.seed,
        "budget": record.budget_bytes,
        "strategy": record.variant or record.strategy,
    }
    if record.variant:
        settings["variants"] = {record.variant: {"strategy": record.strategy} | record.options}
    else:
        settings["options"] = {record.strategy: record.options}
    (path := directory / "suite.toml").write_text('budgets = ["1MB"]')
    suite = load_suite(path, settings | overrides)
    [job] = make_jobs(suite, make_plan(suite), Hardware.choose("cpu", protocol.precision))
    return job.record
