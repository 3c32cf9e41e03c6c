"""The figures for a paper."""

import io

import pytest
from matplotlib.text import Text
from PIL import Image

import cilbench
from cilbench.budgets.units import MIB
from cilbench.records.versions import STRATEGY_VERSIONS
from cilbench.reporting.plots import Plots
from tests.support.records import make_protocol, make_record, make_report, make_seed_records


@pytest.fixture
def report():
    return make_report(
        [
            *make_seed_records("icarl", 1, [50, 52]),
            *make_seed_records("icarl", 8, [60, 64]),
            *make_seed_records("mine", 1, [55, 57], display_name="Ours $x^"),
            *make_seed_records("joint", None, [90]),
        ]
    )


def get_texts(figure):
    return {text.get_text() for text in figure.findobj(Text)}


def test_every_figure_is_saved_under_a_plain_name_with_its_fonts(report, tmp_path):
    paths = report.save_plots(tmp_path / "figures", "pdf").paths
    assert sorted(path.stem for path in paths) == [
        "accuracy-by-task",
        "accuracy-matrix",
        "accuracy-vs-bytes",
        "accuracy-vs-inference-cost",
        "bytes",
        "compute",
    ]
    for content in (path.read_bytes() for path in paths):
        assert b"/FontFile2" in content and b"/Type3" not in content


@pytest.mark.parametrize(("width", "inches"), [("column", 3.25), ("page", 6.75)])
def test_a_figure_has_the_width_of_a_column_or_a_page(report, width, inches):
    content = Plots(report.sections[0], width=width).render("accuracy-by-task", "png")
    assert Image.open(io.BytesIO(content)).width == inches * 300


def test_bytes_have_a_log_axis_and_seeds_a_band(report):
    [section] = report.sections
    figure = Plots(section, width="column").make_figure("accuracy-vs-bytes")
    axes = figure.axes[0]
    [band] = [path for area in axes.collections for path in area.get_paths() if path.get_extents().width]
    assert axes.get_xscale() == "log"
    assert band.get_extents().intervaly == pytest.approx([51 - 2**0.5, 62 + 8**0.5])
    assert {"Ours $x^", "iCaRL", "Joint (unbudgeted)"} <= get_texts(figure)
    assert not any(section.comparison.protocol.id in text for text in get_texts(figure))


def test_the_budget_can_be_chosen(report, tmp_path):
    figure = Plots(report.sections[0], width="column", budget=8 * MIB).make_figure("accuracy-by-task")
    [line] = figure.axes[0].lines
    assert list(line.get_ydata()) == [62] * 3 and "8.00 MiB" in get_texts(figure)
    with pytest.raises(cilbench.InputError, match="budget is 3MiB"):
        report.save_plots(tmp_path, budget="3MiB")


def test_the_users_strategies_are_never_omitted_and_curves_differ_without_color():
    records = [make_record(name, 1, [80] * 3) for name in STRATEGY_VERSIONS]
    records += [make_record(f"mine{index}", 1, [1] * 3) for index in range(3)]
    plots = Plots(make_report(records).sections[0], width="column")
    lines = plots.make_figure("accuracy-by-task").axes[0].lines
    assert {"mine0", "mine1", "mine2"} <= plots.curves.keys() and plots.omitted_labels
    assert (
        len({line.get_marker() for line in lines}) == len({line.get_color() for line in lines}) == len(lines)
    )


def test_each_protocol_has_its_own_files(tmp_path):
    report = make_report([make_record(), make_record(protocol=make_protocol(weights="int8"))])
    paths = report.save_plots(tmp_path, "svg", only_main=True).paths
    assert [path.name for path in paths] == [
        "accuracy-by-task-track-raw.svg",
        "accuracy-by-task-track-open.svg",
    ]


def test_a_file_name_has_only_the_settings_that_it_needs():
    other = make_protocol(data="photos", data_digest="x", image_shape=(3, 64, 64), class_order=1)
    sections = make_report([make_record(), make_record(protocol=other)]).sections
    assert [section.slug for section in sections] == ["-data-digits", "-data-photos"]


def test_the_compute_figure_of_one_run_has_room_for_its_bar():
    figure = Plots(make_report([make_record()]).sections[0], width="column").make_figure("compute")
    figure.draw_without_rendering()
    assert figure.axes[0].get_position().height * figure.get_figheight() > 0.1


def test_shared_times_are_marked():
    [section] = make_report([make_record(environment={"concurrent_runs": 2})]).sections
    assert "shared" in get_texts(Plots(section, width="page").make_figure("compute"))


def test_the_plot_of_the_test_set_is_named_so_beside_a_validation_split(tmp_path):
    report = make_report([make_record(protocol=make_protocol(validation=share)) for share in (0.0, 0.1)])
    names = {path.name for path in report.save_plots(tmp_path, "svg", only_main=True).paths}
    assert names == {"accuracy-by-task-test.svg", "accuracy-by-task-validation-0-1.svg"}
