"""Jobs: planned runs with their seed, data and hardware, and the record that identifies each."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from cilbench.budgets.pretrained_weights import get_weights_path
from cilbench.data import cache
from cilbench.data.images import Label
from cilbench.data.scenario import Scenario
from cilbench.data.stream import DEFAULT_STREAM_OPTIONS, StreamOptions
from cilbench.errors import InputError
from cilbench.planning.digests import compute_codec_digest, describe_backbone
from cilbench.planning.recipe import RECIPE_KEYS
from cilbench.planning.run_plan import RunPlan
from cilbench.records.identity import RecordIndex, compute_record_id
from cilbench.records.schema import Protocol, Record
from cilbench.records.versions import RECIPE_VERSIONS, has_local_code
from cilbench.registry.fingerprint import compute_fingerprint
from cilbench.registry.options import get_declared_options, get_host_class
from cilbench.registry.user_files import SourceBundle
from cilbench.runtime.device import Hardware
from cilbench.suites.schema import Suite
from cilbench.training.strategy import Strategy, has_capability, is_user_defined


@dataclass(frozen=True, kw_only=True)
class Job:
    """A run that is ready to start. It can be sent to a worker process."""

    plan: RunPlan
    record: Record
    """Everything but the results."""
    tasks: tuple[tuple[Label, ...], ...]
    """Each task's labels in the data set."""
    hardware: Hardware
    stream_options: StreamOptions = DEFAULT_STREAM_OPTIONS
    earlier_model_path: Path | None = None
    """The saved model of a finished run that had only the first tasks, from which this one may continue."""

    @property
    def pretrained_digest(self) -> str:
        """The digest of the backbone's initial weights, or "" if it has none."""
        return self.record.pretrained_digest

    @property
    def cached_files(self) -> list[Path]:
        """The files that it reads from the cache."""
        weights = [get_weights_path(self.pretrained_digest)] if self.pretrained_digest else []
        return cache.get_cache_files(self.record.protocol.data_digest) + weights

    def load_scenario(self) -> Scenario:
        """Return its scenario, which consecutive jobs with the same tasks share."""
        protocol = self.record.protocol
        return _load_scenario(protocol.data_digest, self.tasks, protocol.validation, self.stream_options)

    def make_failed_record(self, message: str) -> Record:
        """Return its record with the status "failed" and `message`."""
        return self.record.as_failed(message)

    def check_worker_source(self) -> Record | None:
        """Return a failed record if this process has another strategy or codec than the planner had."""
        spec = self.plan.spec
        if (actual := compute_codec_digest(spec.encodings)) != (expected := self.record.codec_digest):
            return self.make_failed_record(
                f"codec {spec.encodings.codec} has output hash {actual} on the worker, expected {expected}. "
                "Install the same version of Pillow on every worker"
            )
        if isinstance(spec.source, SourceBundle):
            return None
        actual, expected = compute_fingerprint(spec.load_strategy_class()).digest, self.record.strategy_digest
        if actual == expected:
            return None
        return self.make_failed_record(
            f"strategy {spec.strategy_name!r} has source hash {actual} on the worker, expected {expected}. "
            f"Install the same version on every worker, and set class attributes with "
            f"options.{spec.strategy_name}"
        )


def make_jobs(suite: Suite, run_plans: list[RunPlan], hardware: Hardware) -> list[Job]:
    """Return a job on `hardware` for each of `suite.replicates`, and within it each of `run_plans`."""
    data, protocol = suite.image_set, _make_protocol(suite, run_plans[0], hardware)
    tested = {data.classes[number] for number in set(data.test.labels.tolist())}
    get_backbone_fields = lru_cache(partial(describe_backbone, suite))
    describe_strategy: Callable[[Any], dict[str, Any]] = lru_cache(_describe_strategy)
    plan_fields = [
        describe_strategy(plan.spec.load_strategy_class())
        | get_backbone_fields(plan.spec.backbone)
        | _describe_plan(plan, protocol)
        for plan in run_plans
    ]
    jobs, stream_options = [], suite.get_stream_options(data.dataset_info)
    for seed, pooled_order in suite.replicates:
        tasks = tuple(map(tuple, suite.get_task_classes(data.dataset_info, seed, pooled_order)))
        class_order = list(dict.fromkeys(label for task in tasks for label in task))
        if not suite.validation and (untested := [label for label in class_order if label not in tested]):
            raise InputError(
                f"classes {untested} have no test images; add some, or list others in class_order"
            )
        for plan, fields in zip(run_plans, plan_fields, strict=True):
            record = Record(
                id="",
                suite=suite.name,
                seed=seed,
                pooled_order=pooled_order,
                class_order=class_order,
                test_overlap=None if suite.validation else data.overlap,
                generated_split=data.generated_split and not suite.validation,
                white_levels=dict(data.white_levels),
                environment={},
                **fields,
            )
            record.id = compute_record_id(record)
            job_hardware = replace(
                hardware,
                cuda_graphs=hardware.cuda_graphs and _allows_graphs(plan, record),
                compiles_layers=suite.compile_layers and not has_local_code(record),
            )
            jobs.append(
                Job(
                    plan=plan,
                    record=record,
                    tasks=tasks,
                    hardware=job_hardware,
                    stream_options=stream_options,
                )
            )
    return jobs


def _allows_graphs(plan: RunPlan, record: Record) -> bool:
    """Return False for local code, such as a patch of a built-in, that is not declared safe to capture."""
    if not has_local_code(record):
        return True
    host_class = get_host_class(plan.spec.load_strategy_class())
    return is_user_defined(host_class) and has_capability(host_class, "supports_cuda_graph")


def adopt_stored_ids(jobs: list[Job], records: Iterable[Record], *, any_precision: bool) -> list[Job]:
    """Return `jobs`, where each that one of `records` makes unnecessary has the `id` of that record.

    An id names a run's files, and those of an earlier format or of another precision have another.
    `any_precision` says whether the suite leaves the precision to the machine.
    """
    index = RecordIndex(records)
    return [
        replace(job, record=job.record.model_copy(update={"id": stored.id}))
        if (stored := index.find_reusable(job.record, any_precision=any_precision))
        else job
        for job in jobs
    ]


def _describe_strategy(strategy_class: type[Strategy]) -> dict[str, Any]:
    fingerprint = compute_fingerprint(strategy_class)
    defaults = {name: getattr(strategy_class, name) for name in get_declared_options(strategy_class)}
    return {
        "strategy": strategy_class.name,
        "strategy_version": fingerprint.version,
        "strategy_digest": fingerprint.digest,
        "strategy_source": fingerprint.sources,
        "strategy_directory": fingerprint.directory,
        "option_defaults": _convert_to_json(defaults),
        "classifier": strategy_class.classifier,
    }


def _describe_plan(plan: RunPlan, protocol: Protocol) -> dict[str, Any]:
    spec = plan.spec
    encodings = {"exemplars": spec.encodings.codec, "weights": spec.encodings.weights}
    fields = {
        "protocol": protocol.model_copy(update=encodings),
        "codec_digest": compute_codec_digest(spec.encodings),
        "options": _convert_to_json(spec.options),
        "own_components": plan.own_components,
        "variant": spec.variant,
        "trials": spec.trials,
        "budget_bytes": spec.memory_budget.limit_bytes,
        "exemplar_budget": spec.memory_budget.exemplar_budget,
        "budget_label": plan.budget_label,
        "model_fraction": plan.model_fraction,
        "recipe": spec.recipe.to_record(),
        "status": "does-not-fit" if plan.infeasible_reason else "failed",
        "message": plan.infeasible_reason,
    }
    return fields | ({"classifier": spec.options["classifier"]} if "classifier" in spec.options else {})


def _convert_to_json(value: Any) -> Any:
    """Return `value` as it is after a record is written and read, so that it gives the same run key."""
    return json.loads(to_json(value, inf_nan_mode="strings", fallback=repr))


def _make_protocol(suite: Suite, run_plan: RunPlan, hardware: Hardware) -> Protocol:
    data = suite.image_set
    overrides = suite.model_dump(include=RECIPE_KEYS, exclude_none=True)
    if not data.mirrorable:  # The same images from a file would be mirrored.
        overrides["augmentation"] = list(run_plan.spec.recipe.augmentation)
    return Protocol(
        data=data.name,
        data_digest=data.digest,
        image_shape=data.dataset_info.shape,
        tasks=list(map(len, run_plan.spec.image_counts)),
        class_order="pooled" if suite.class_orders else suite.class_order,
        scenario=suite.scenario,
        domains=[domain.name for domain in suite.get_stream_options(data.dataset_info).domains],
        imbalance_ratio=suite.imbalance_ratio,
        imbalance_order=suite.imbalance_order,
        overrides=overrides,
        precision=hardware.precision,
        trainer_version=RECIPE_VERSIONS[suite.recipe],
        moved_copies=data.dataset_info.count_moved_copies(suite.validation),
        **suite.model_dump(include={"validation", "accounting", "recipe", "exemplars", "weights"}),
    )


@lru_cache(maxsize=1)
def _load_scenario(
    data_digest: str, tasks: tuple[tuple[Label, ...], ...], validation: float, options: StreamOptions
) -> Scenario:
    return Scenario(cache.open_dataset(data_digest), tasks, validation, options)
