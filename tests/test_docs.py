"""The manual's examples run, and its figures are the records'."""

import inspect
import json
import re
import sys
import tomllib
from pathlib import Path

import pytest
import typer

import cilbench
from cilbench.cli.commands import app
from cilbench.planning.variants import expand_strategy_configs
from cilbench.records import store
from cilbench.records.schema import Record, TaskRecord
from cilbench.registry.discovery import get_builtin_strategies
from cilbench.registry.options import get_declared_options
from cilbench.strategies.exits.wrapper import Exits
from cilbench.suites import BUILTIN_SUITES
from cilbench.suites.loader import load_suite
from cilbench.suites.schema import Suite
from cilbench.training.strategy import Strategy
from tests.support.paths import REFERENCE, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def get_example(page, language, index=0):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[index]


def test_the_new_check_and_run_example(cli):
    outcomes = [
        cli(line.removeprefix("cilbench "))
        for line in get_example("how-to/writing-a-strategy.md", "sh").splitlines()
    ]
    assert [code for code, _, _ in outcomes] == [0, 0, 0]
    assert "smoothed (smoothing=0.2)" in outcomes[-1][1] and "memo" in outcomes[-1][1]


def test_the_python_and_suite_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(get_example("reference/python-api.md", "python"), names := {})
    Path("mine.toml").write_text(get_example("reference/suites.md", "toml"))
    assert list(names["runs"].status) == ["done", "done"] and cilbench.plan("mine.toml").fits.all()


def test_the_tuning_and_plugin_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tuned.toml").write_text(get_example("how-to/tuning.md", "toml"))
    Path("stock.py").write_text(get_example("how-to/avalanche.md", "python"))
    assert list(cilbench.run("tuned.toml", steps=2, trials=3).variant) == ["icarl, tuned", "memo, tuned"]
    assert list(cilbench.run("quickstart", strategy="stock.py", budget="200KiB", steps=2).status) == ["done"]


def test_the_cloning_and_exit_examples(cli):
    lines = [
        *get_example("how-to/cloning.md", "sh").splitlines(),
        *get_example("reference/families.md", "sh", 1).splitlines(),
    ]
    assert [cli(line.removeprefix("cilbench ") + " --set steps=10")[0] for line in lines] == [0] * 4
    exec(get_example("how-to/cloning.md", "python").replace("steps=100", "steps=10"), names := {})
    assert names["received"].classes == [0, 1, 2, 3, 4]


def test_the_encodings_example(cli):
    code, output, _ = cli(
        get_example("how-to/encodings.md", "sh").removeprefix("cilbench ") + " --set steps=4"
    )
    assert code == 0 and output.count("webp-80, int8") == 2


def test_the_torch_dataset_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(get_example("how-to/own-data.md", "python").replace("out=", "steps=2, out="), names := {})
    assert list(names["runs"].status) == ["done"]


def test_the_avalanche_script_example():
    exec(get_example("how-to/avalanche.md", "python", 1), names := {})
    assert sorted(names["strategy"].classes) == [0, 1, 2, 3] and names["metrics"]


def get_section(page, anchor):
    """Return the text below the heading with `anchor`, up to the next heading."""
    parts = re.split(r"^#+ (.*)", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
    return dict(zip(map(make_anchor, parts[1::2]), parts[2::2], strict=True))[anchor]


def make_anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@pytest.mark.parametrize("name", get_builtin_strategies())
def test_a_strategys_options_are_in_its_row_or_in_a_section_that_it_links(name):
    tables, _, _ = (ROOT / "docs/reference/strategies.md").read_text().partition("## Scenarios")
    [row] = re.findall(rf"^\| [^|]*`{name}`[^|]*\|.*", tables, re.MULTILINE)
    sections = [
        get_section(f"reference/{page}", anchor)
        for page, anchor in re.findall(r"\]\(([^)#]+)#([^)]+)\)", row)
    ]
    text = "".join([row, *sections, get_section("reference/strategies.md", "options-that-strategies-share")])
    options = get_declared_options(get_builtin_strategies()[name])
    assert [option for option in options if f"`{option}`" not in text] == []


@pytest.mark.parametrize("scenario", ["domain-incremental", "online"])
def test_a_scenarios_row_lists_the_strategies_that_declare_it(scenario):
    text = get_section("reference/strategies.md", "scenarios")
    [row] = re.findall(rf"^\| \[{scenario.capitalize()}\].*", text, re.MULTILINE)
    declarations = {name: vars(cls).get("scenarios", ()) for name, cls in get_builtin_strategies().items()}
    assert set(re.findall(r"`(\S+)`", row)) == {
        name for name in declarations if scenario in declarations[name]
    }


def test_every_builtin_suite_is_documented():
    text = get_section("reference/suites.md", "built-in-suites")
    assert set(re.findall(r"^\| `(\S+)`", text, re.MULTILINE)) == set(BUILTIN_SUITES)


def test_the_options_of_exits_are_in_their_section():
    text = get_section("reference/families.md", "early-exits")
    options = get_declared_options(Exits).keys() - get_declared_options(Strategy).keys()
    assert options and [option for option in options if f"`{option}`" not in text] == []


def test_every_suite_key_is_documented():
    text = "".join((ROOT / "docs/reference" / page).read_text() for page in ("suites.md", "data.md"))
    assert [key for key in Suite.model_fields if not re.search(f"`{key}[`.]", text)] == []


@pytest.mark.parametrize("model", [Record, TaskRecord])
def test_every_record_field_is_documented(model):
    text = get_section("reference/file-formats.md", "records")
    assert [name for name in model.model_fields if f"`{name}`" not in text] == []


def test_every_command_line_option_is_documented():
    def find_options(command):
        subcommands = getattr(command, "commands", {}).values()
        options = {name for parameter in command.params for name in parameter.opts if name.startswith("--")}
        return options.union(*map(find_options, subcommands))

    documented = set(re.findall(r"--\w[\w-]*", (ROOT / "docs/reference/cli.md").read_text()))
    assert documented - {"--help"} == find_options(typer.main.get_command(app))


def test_the_python_reference_has_each_function_with_its_parameters():
    text = (ROOT / "docs/reference/python-api.md").read_text()
    signatures = dict(re.findall(r"^\| `(\w+)\((.*?)\)`", text, re.MULTILINE))
    for name, function in inspect.getmembers(cilbench, inspect.isfunction):
        assert re.findall(r"\w+", signatures[name]) == list(inspect.signature(function).parameters), name


def test_every_strategy_has_a_paper_or_is_said_to_have_none():
    text = get_section("reference/strategies.md", "papers")
    assert [name for name in get_builtin_strategies() if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        headings = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert path.exists() and anchor in ["", *map(make_anchor, headings)], f"{target}#{anchor}"


def test_the_cloning_table_has_the_recorded_accuracies():
    expected = []
    for data in ("fashion-mnist", "cifar100"):
        for path in sorted((REFERENCE / "cloning" / data).glob("*.json")):
            accuracies = [f"{row['overall']:.1f}" for row in json.loads(path.read_text())]
            expected.append(f"| {' | '.join([f'`{data}`', *path.stem.split('-'), *accuracies])} |")
    section = get_section("benchmarks/studies.md", "between-two-models")
    assert expected and re.findall(r"^\| `.*", section, re.MULTILINE) == expected


def test_the_comparison_with_pycil_has_the_recorded_accuracies():
    section, runs = (
        get_section("benchmarks/reproduction.md", "against-pycil"),
        store.find(REFERENCE / "checks/pycil-protocol"),
    )
    assert len(runs) == 3
    for run in runs:
        accuracies = ", ".join(f"{task.accuracy:.1f}" for task in run.tasks)
        assert f"| `{run.strategy}` | {run.budget_bytes} | {accuracies} |" in section


def test_the_readmes_findings_are_in_generated_blocks_of_other_pages():
    def find_accuracies(text):
        return set(re.findall(r"\b\d\d\.\d\d\b", text))

    pages = [REFERENCE / "README.md", *ROOT.glob("docs/benchmarks/*.md")]
    text = "".join(page.read_text() for page in pages)
    blocks = re.findall("<!-- generated:.*?<!-- end generated -->", text, re.DOTALL)
    quoted = find_accuracies(get_section("../README.md", "findings"))
    assert quoted and quoted <= find_accuracies("".join(blocks))


def test_the_reference_suites_can_be_read():
    suites = sorted(ROOT.glob("results/reference/suites/*.toml"))
    assert suites and all(expand_strategy_configs(load_suite(path)) for path in suites)


def test_each_command_behind_a_figure_has_its_records(cli, monkeypatch):
    monkeypatch.chdir(REFERENCE / "suites")
    recorded = {
        (
            run.strategy,
            run.variant,
            run.budget_bytes,
            run.seed,
            run.protocol.validation,
            run.protocol.overrides.get("steps"),
        )
        for run in store.find(REFERENCE)
    }

    def check_suite(suite, options):
        planned = {
            (config.strategy_class.name, config.variant, budget, seed, suite.validation, suite.steps)
            for config in expand_strategy_configs(suite)
            for budget in (suite.budgets if config.strategy_class.budgeted else [None])
            for seed in suite.seeds
        }
        sys.exit(0 if planned <= recorded else f"no records of {planned - recorded}")

    monkeypatch.setattr("cilbench.execution.scheduler.execute", check_suite)
    text = "".join(
        (ROOT / "docs/benchmarks" / page).read_text()
        for page in ("leaderboard.md", "studies.md", "performance.md")
    )
    text += get_section("benchmarks/reproduction.md", "against-pycil")
    commands = re.findall(r"cilbench (run [^`\n]+)", text.replace("\\\n", ""))
    assert len(commands) > 15
    for command in commands:
        code, _, message = cli(command.replace("NAME", "icarl").replace("BYTES", "2775616"))
        assert not code, f"{command}: {code} {message}"


def test_the_readmes_strategy_runs_and_is_the_one_in_its_table(run, tmp_path):
    (tmp_path / "mine.py").write_text(get_example("../README.md", "python"))
    [result] = run(tmp_path / "mine.py").itertuples()
    recorded_versions = {record.strategy_version for record in store.find(REFERENCE / "quickstart")}
    assert result.status == "done" and result.strategy_version in recorded_versions


def test_the_readme_links_every_page():
    text = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in text] == []


def test_the_citation_and_the_changelog_name_the_current_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"version: {version}" in (ROOT / "CITATION.cff").read_text().splitlines()
    assert re.findall("^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == version


def test_ci_runs_the_readmes_test_command():
    assert (ROOT / ".ci/run").read_text().splitlines()[-1] in PAGES[0].read_text().splitlines()
