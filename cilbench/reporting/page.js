// The interactive parts of the HTML report. page.py writes the data that this reads.
"use strict";

const MARKERS = ["circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "x", "star",
  "triangle-left", "triangle-right", "hexagon"];
const DASHES = ["solid", "dash", "dashdot", "longdashdot", "longdash"];
const PLOT_CONFIG = { responsive: true, displaylogo: false, showSendToCloud: false,
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]] };
const MAX_LEGEND_CHARACTERS = 30;

// Plotly interprets a subset of HTML in its text, so users' text is escaped.
function escapeText(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function formatLegendName(name) {
  const lines = name.match(new RegExp(`.{1,${MAX_LEGEND_CHARACTERS}}(?: |$)|.{1,${MAX_LEGEND_CHARACTERS}}`, "gsu"));
  return lines.map((line) => escapeText(line.trimEnd())).join("<br>");
}

function makeLayout(title, xaxis, yaxis) {
  return {
    title: { text: escapeText(title), x: 0, xref: "paper", font: { size: 14 } },
    xaxis: { zeroline: false, automargin: true, ...xaxis },
    yaxis: { zeroline: false, automargin: true, ...yaxis },
    font: { family: "system-ui, sans-serif", size: 12 },
    margin: { t: 50, r: 10, b: 45, l: 55 },
    legend: { tracegroupgap: 0, traceorder: "normal" },
    showlegend: true,
    hovermode: "closest",
  };
}

function getSortValue(cell) {
  if (cell.dataset.budget) return Number(cell.dataset.budget);
  return cell.classList.contains("number") ? parseFloat(cell.textContent.replaceAll(",", "")) : cell.textContent;
}

// Numbers sort from the highest and text from A. A second click reverses the order. Missing numbers stay last.
function sortTable(header) {
  const body = header.closest("table").tBodies[0];
  const previous = header.getAttribute("aria-sort");
  const isDescending = previous ? previous === "ascending" : header.classList.contains("number");
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
  const entries = [...body.rows].map((row) => ({ row, value: getSortValue(row.cells[header.cellIndex]) }));
  entries.sort(({ value: first }, { value: second }) => {
    if (Number.isNaN(first) || Number.isNaN(second)) return Number.isNaN(first) - Number.isNaN(second);
    const order = typeof first === "number" && typeof second === "number"
      ? first - second
      : String(first).localeCompare(String(second), "en", { numeric: true });
    return isDescending ? -order : order;
  });
  body.append(...entries.map((entry) => entry.row));
}

function openLedger(data, group) {
  const dialog = document.querySelector("dialog");
  const seedSelect = dialog.querySelector("select");
  const table = dialog.querySelector("table");
  dialog.querySelector("h3").textContent = `${group.name}, ${group.budgetText}`;
  seedSelect.replaceChildren(...group.runs.map((run) => new Option(run.seed)));
  seedSelect.onchange = () => {
    const run = group.runs[seedSelect.selectedIndex];
    dialog.querySelector(".outcome").textContent = `Run ${run.id}: ${run.outcome}`;
    table.caption.textContent = run.taskCount ? `Ledger after task ${run.taskCount}` : "No task finished";
    table.tBodies[0].replaceChildren();
    for (const [attribute, category, bytes] of run.ledger) {
      const row = table.tBodies[0].insertRow();
      for (const text of [attribute, data.categories[category], bytes.toLocaleString("en")]) {
        row.insertCell().textContent = text;
      }
      row.lastChild.className = "number";
    }
    const total = run.ledger.reduce((sum, entry) => sum + entry[2], 0);
    table.tFoot.rows[0].lastChild.textContent = total.toLocaleString("en");
  };
  seedSelect.onchange();
  dialog.showModal();
  const plot = dialog.querySelector(".plot");
  plot.hidden = !group.matrix;
  if (!group.matrix) return;
  const heatmap = { type: "heatmap", z: group.matrix, x0: 1, dx: 1, y0: 1, dy: 1, zmin: 0, zmax: 100,
    colorscale: "Viridis", hoverongaps: false, hovertemplate: "Task %{x} after task %{y}: %{z}%<extra></extra>" };
  const tasks = { showgrid: false, dtick: Math.ceil(group.matrix.length / 10) };
  const layout = makeLayout("Accuracy matrix (%), mean over seeds", { ...tasks, title: { text: "Scored task" } },
    { ...tasks, title: { text: "After task" }, autorange: "reversed" });
  Plotly.newPlot(plot, [heatmap], { ...layout, showlegend: false }, PLOT_CONFIG);
}

// The plots, controls and tables of one protocol.
class SectionView {
  constructor(element, data) {
    this.element = element;
    this.data = data;
    this.plots = new Map();
    this.budgetSelect = element.querySelector("select[name=budget]");
    this.logSelect = element.querySelector("select[name=log]");
    const logNames = new Set(data.groups.flatMap((group) => Object.keys(group.logs ?? {})));
    this.logSelect.append(...[...logNames].map((name) => new Option(name, name, false, name === "loss")));
    this.logSelect.parentElement.hidden = logNames.size === 0;
    this.budgetSelect.onchange = this.logSelect.onchange = () => this.update();
    element.addEventListener("click", (event) => {
      const index = event.target.closest("[data-group]")?.dataset.group;
      if (index !== undefined) openLedger(data, data.groups[index]);
    });
  }

  update() {
    for (const cell of this.element.querySelectorAll("td:first-child[data-budget]")) {
      cell.parentElement.hidden = ![cell.dataset.budget, ""].includes(this.budgetSelect.value);
    }
    if (this.data.curves.length === 0) return;
    const budget = Number(this.budgetSelect.value) || this.data.mainBudget;
    const results = this.data.curves.flatMap((curve) => curve.groups
      .map((index) => ({ curve, index, group: this.data.groups[index] }))
      .filter(({ group }) => group.budget === budget));
    const suffix = ` at ${results[0].group.budgetText}`;
    if (this.data.mainBudget) {
      for (const metric of Object.keys(this.data.axisTitles)) this.drawBudgetCurves(metric);
    }
    this.drawTaskCurves(results, suffix);
    if (results[0].group.anytime.x.length) this.drawAnytimeCurves(results, suffix);
    if (this.logSelect.length) this.drawLogs(results, suffix);
    this.drawBytes(results.filter(({ curve }) => curve.visible), suffix);
    this.drawInferenceCost(results, suffix);
  }

  // Traces of a configuration carry its index in `meta`, and their points a group's index in `customdata`.
  makeTrace(curve, properties) {
    const { color } = curve;
    const index = this.data.curves.indexOf(curve);
    return {
      type: "scatter", mode: "lines+markers", name: formatLegendName(curve.name), meta: index,
      legendgroup: String(index), visible: curve.visible || "legendonly", hoverinfo: "text",
      line: { color, dash: DASHES[curve.style % DASHES.length], width: 1.8 },
      marker: { color, symbol: MARKERS[curve.style % MARKERS.length], size: 7 },
      ...properties,
    };
  }

  makeSeriesTrace(curve, series, groupIndices, describePoint) {
    const hovertext = series.y.map((value, point) => {
      const spread = series.spread[point] ? ` ±${series.spread[point].toFixed(2)}` : "";
      return `${escapeText(curve.name)}<br>${describePoint(point)}: ${value.toFixed(2)}${spread}`;
    });
    const errorBars = { array: series.spread.map((spread) => spread || null), thickness: 1, width: 3 };
    return this.makeTrace(curve, { x: series.x, y: series.y, error_y: errorBars, hovertext, customdata: groupIndices });
  }

  drawBudgetCurves(metric) {
    const { curves, groups, published, axisTitles, hasEqualStorage } = this.data;
    const ticks = new Map(groups.filter((group) => group.budget).map((group) => [group.budget, group.budgetText]));
    const sizes = curves.flatMap((curve) => curve.metrics[metric].x).filter(Boolean);
    const budgetRange = [Math.min(...sizes), Math.max(...sizes)];
    const traces = curves.map((curve) => {
      const series = curve.metrics[metric];
      const describePoint = (point) => groups[curve.groups[point]].budgetText;
      const trace = this.makeSeriesTrace(curve, series, curve.groups, describePoint);
      if (series.x[0]) return trace;
      const repeat = (values) => [values[0], values[0]]; // An unbudgeted result spans all budgets.
      return { ...trace, name: `${trace.name} (unbudgeted)`, x: budgetRange, y: repeat(trace.y),
        hovertext: repeat(trace.hovertext), customdata: repeat(trace.customdata) };
    });
    for (const [index, curve] of published.entries()) {
      traces.push({ type: "scatter", name: curve.name, x: curve.budgets, y: curve[metric], hoverinfo: "name+y",
        line: { dash: "dot", color: "#777", width: 1 }, marker: { symbol: `${MARKERS[index]}-open` } });
    }
    const tickSettings = hasEqualStorage
      ? { tickvals: [...ticks.keys()], ticktext: [...ticks.values()].map(escapeText) }
      : { tickformat: "~s", ticksuffix: "B" };
    const xaxis = { type: "log", title: { text: this.data.sizeAxisTitle }, ...tickSettings };
    this.draw(metric, traces, makeLayout(`${axisTitles[metric]} by memory`, xaxis, {}));
  }

  drawTaskCurves(results, suffix) {
    const traces = results.map(({ curve, index, group }) => this.makeSeriesTrace(
      curve, group.byTask, group.byTask.x.map(() => index), (point) => `After task ${point + 1}`));
    this.draw("tasks", traces, makeLayout(`Accuracy (%)${suffix}`, { title: { text: this.data.taskAxisTitle } }, {}));
  }

  drawAnytimeCurves(results, suffix) {
    const traces = results.map(({ curve, index, group }) => ({ ...this.makeSeriesTrace(
      curve, group.anytime, group.anytime.x.map(() => index), (point) => `${Math.round(group.anytime.x[point])} images`),
    mode: "lines", error_y: undefined }));
    const xaxis = { title: { text: "Training images seen" } };
    this.draw("anytime", traces, makeLayout(`Anytime accuracy (%)${suffix}`, xaxis, {}));
  }

  drawLogs(results, suffix) {
    const name = this.logSelect.value;
    const traces = results.filter(({ group }) => Object.hasOwn(group.logs, name)).map(({ curve, index, group }) => {
      const { x, y } = group.logs[name];
      return this.makeTrace(curve, { x, y, mode: "lines", customdata: x.map(() => index),
        hovertext: escapeText(curve.name), hoverinfo: "text+x+y" });
    });
    this.draw("logs", traces, makeLayout(`${name}${suffix}, first seed`, { title: { text: "Training step" } }, {}));
  }

  drawBytes(results, suffix) {
    const rows = results.map((_, row) => row);
    const entries = this.data.plottedCategories.map((category) => [category, this.data.categories[category]]);
    const traces = entries.map(([category, title], index) => ({
      type: "bar", orientation: "h", name: title, y: rows, x: results.map(({ group }) => group.bytes[category]),
      marker: { color: this.data.categoryColors[category], pattern: { shape: index % 2 ? "/" : "" } },
      customdata: results.map((result) => result.index), hovertemplate: `${title}: %{x:,.0f} bytes<extra></extra>`,
    })).filter((trace) => trace.x.some(Boolean));
    const yaxis = { tickvals: rows, ticktext: results.map(({ curve }) => formatLegendName(curve.name)),
      autorange: "reversed" };
    const layout = makeLayout(`Memory after the last task${suffix}`, { title: { text: "Bytes" } }, yaxis);
    this.draw("bytes", traces, { ...layout, barmode: "stack" });
  }

  drawInferenceCost(results, suffix) {
    const traces = results.map(({ curve, index, group }) => {
      const { accuracy, macs } = group.operatingPoints;
      const order = [...macs.keys()].sort((first, second) => macs[first] - macs[second]);
      return this.makeTrace(curve, { x: order.map((point) => macs[point]), y: order.map((point) => accuracy[point]),
        customdata: order.map(() => index), hovertext: escapeText(curve.name), hoverinfo: "text+x+y" });
    });
    const xaxis = { title: { text: "MACs per image" } };
    this.draw("cost", traces, makeLayout(`Last accuracy (%) by inference cost${suffix}`, xaxis, {}));
  }

  draw(name, traces, layout) {
    if (this.plots.has(name)) {
      Plotly.react(this.plots.get(name), traces, layout, PLOT_CONFIG);
      return;
    }
    const plot = this.element.querySelector(".plots").appendChild(document.createElement("div"));
    plot.className = "plot";
    plot.dataset.name = name;
    this.plots.set(name, plot);
    Plotly.newPlot(plot, traces, layout, PLOT_CONFIG);
    plot.on("plotly_click", ({ points: [point] }) => {
      if (point.customdata !== undefined) openLedger(this.data, this.data.groups[point.customdata]);
    });
    // A toggle in one legend applies to the configuration in every plot.
    plot.on("plotly_restyle", () => {
      const toggled = plot.data.filter((trace) => trace.meta !== undefined);
      for (const trace of toggled) this.data.curves[trace.meta].visible = trace.visible === true;
      if (toggled.length) this.update();
    });
  }
}

document.addEventListener("click", (event) => {
  const header = event.target.closest("th:has(button)");
  if (header) sortTable(header);
});
const sectionData = JSON.parse(document.getElementById("report-data").textContent);
const views = [...document.querySelectorAll("section")].map((element, index) => {
  return new SectionView(element, sectionData[index]);
});
for (const view of views) view.update();
