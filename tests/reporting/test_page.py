"""The HTML report, in headless Chromium."""

import pytest

from cilbench.budgets.forms import ExemplarBudget
from cilbench.budgets.units import MIB
from tests.support.browser import open_browser, open_page
from tests.support.records import generate_records, make_protocol, make_record, render_report

MARKUP = '</script><img src=x onerror="alert(1)"><b>%{y}</b> &amp; <a href="https://example.org">a</a>'


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


def write_page(directory, records):
    path = directory / "report.html"
    path.write_text(render_report(records, "html"), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def records():
    return list(generate_records(strategy_count=20, budget_count=3, seed_count=2))


@pytest.fixture(scope="module")
def page(browser, records, tmp_path_factory):
    with open_page(browser, write_page(tmp_path_factory.mktemp("page"), records)) as page:
        yield page


def get_traces(page, plot_name):
    return page.locator(f".plot[data-name={plot_name}]").evaluate("plot => plot.data")


def test_exemplar_budgets_can_be_selected_and_an_online_stream_has_an_anytime_curve(browser, tmp_path):
    budgets = {ExemplarBudget(count=20): 30, ExemplarBudget(count=20, per_class=True): 60}
    records = [make_record(mib=None, exemplar_budget=budget) for budget in budgets]
    for record in records:
        record.tasks[0].anytime_accuracies = [(100, budgets[record.budget])]
    with open_page(browser, write_page(tmp_path, records)) as page:
        for budget, accuracy in budgets.items():
            page.select_option("select[name=budget]", label=str(budget))
            cells = page.locator("table[data-name=accuracy] tbody tr:visible td:first-child")
            assert cells.all_inner_texts() == [str(budget)] and get_traces(page, "anytime")[0]["y"] == [
                accuracy
            ]


def test_a_click_on_a_header_sorts_by_value(page):
    table = page.locator("table[data-name=accuracy]")
    index = table.locator("th").all_inner_texts().index("per MiB")
    for is_descending in (True, False):
        table.locator("th").nth(index).click()
        cells = table.locator(f"tbody td:nth-child({index + 1})").all_text_contents()
        values = [float(text.split()[0]) for text in cells]
        assert len(values) == 60 and values == sorted(values, reverse=is_descending)


def test_the_budget_selector_changes_the_plots_and_the_tables(page, records):
    page.select_option("select[name=budget]", str(MIB))
    budgets = page.locator("table[data-name=accuracy] tbody tr:visible td:first-child").all_inner_texts()
    [trace] = [trace for trace in get_traces(page, "tasks") if trace["name"] == "s0"]
    runs = [record for record in records if (record.strategy, record.budget_bytes) == ("s0", MIB)]
    page.select_option("select[name=budget]", "")
    assert budgets == ["1.00 MiB"] * 20
    assert trace["y"][-1] == pytest.approx(sum(run.tasks[-1].accuracy for run in runs) / 2)


def test_a_legend_entry_toggles_its_curve_in_every_plot(page):
    plot = page.locator(".plot[data-name=average_accuracy]")
    assert plot.locator(".scatterlayer .trace").count() == 20
    plot.locator(".legendtoggle").first.click()
    page.wait_for_selector(".plot[data-name=tasks] .scatterlayer .trace >> nth=19", state="detached")
    assert [trace["name"] for trace in get_traces(page, "logs") if trace["visible"] is not True] == ["s19"]
    plot.locator(".legendtoggle").first.click()
    page.wait_for_selector(".plot[data-name=tasks] .scatterlayer .trace >> nth=19", state="attached")


def test_loss_curves_span_all_tasks(page, records):
    [trace] = [trace for trace in get_traces(page, "logs") if trace["name"] == "s0"]
    record = next(record for record in records if (record.strategy, record.budget_bytes) == ("s0", 3 * MIB))
    assert (trace["x"][-2], trace["y"][-2]) == (6000, record.tasks[-1].logs["loss"][-1][1])


def test_a_point_can_be_hovered_and_clicked(page):
    point = page.locator(".plot[data-name=average_accuracy] .point").first
    point.hover(force=True)
    assert "1.00 MiB: " in page.locator(".hovertext").text_content()
    point.click(force=True)
    page.wait_for_selector("dialog[open]")
    assert page.locator("dialog h3").inner_text().endswith(", 1.00 MiB")
    page.keyboard.press("Escape")


def test_a_click_on_a_result_opens_the_ledger_of_each_seed(page, records):
    page.locator("table[data-name=main] tbody tr:has(td:text-is('s7'), button:text-is('s7')) button").nth(
        3
    ).click()
    page.select_option("select[name=seed]", "1")
    [record] = [r for r in records if (r.strategy, r.budget_bytes, r.seed) == ("s7", 2 * MIB, 1)]
    outcome, sizes = (
        page.locator(".outcome").inner_text(),
        page.locator("dialog tbody td:last-child").all_inner_texts(),
    )
    page.keyboard.press("Escape")
    assert record.id in outcome and sizes == [f"{entry.bytes:,}" for entry in record.tasks[-1].ledger]


def test_users_text_stays_text(browser, tmp_path):
    protocol = make_protocol(data=MARKUP)
    tasks = [task.model_copy(update={"logs": {MARKUP: [(1, 1.0)]}}) for task in make_record().tasks]
    records = [
        make_record("mine", protocol=protocol, display_name=MARKUP, tasks=tasks),
        make_record("der", protocol=protocol, status="failed", message=MARKUP),
    ]
    with open_page(browser, write_page(tmp_path, records)) as page:
        legend_text = page.locator(".legendtext").first.text_content()
        assert legend_text.replace(" ", "") == MARKUP.replace(" ", "")
        assert MARKUP in page.locator("h2").text_content()
        assert MARKUP in page.locator(".plot[data-name=logs] .gtitle").text_content()
        page.locator("button[data-group]", has_text="failed").first.click()
        assert MARKUP in page.locator(".outcome").text_content()
        assert page.locator("body img, body b, body a[*|href]").count() == 0
