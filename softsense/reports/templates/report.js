// Draws each <div data-chart> of a report from the JSON that is embedded in the same file.
(() => {
  const { COLORS, drawBars, drawChart, escapeMarkup } = Charts;
  const DELAY_UNITS = [["hours", 36e5], ["minutes", 6e4], ["seconds", 1e3]]; // [name, ms]
  const chartData = JSON.parse(document.getElementById("charts").textContent);
  const { trend, sample_scale: sampleScale } = chartData;
  const timeScale = sampleScale ? Charts.createSampleScale(sampleScale) : Charts.UTC_TIME_SCALE;
  const fullRange = [trend.health.time[0], trend.health.time.at(-1)];
  const linkedCharts = [];

  function zoomLinkedCharts(range) {
    for (const node of linkedCharts) Plotly.update(node, {}, { "xaxis.range": (range ?? fullRange).map(timeScale.toAxis) });
  }

  /** Adds `node` to the charts that zoom together, and returns their options. */
  function linkChart(node) {
    linkedCharts.push(node);
    return { timeScale, range: fullRange, excludedIntervals: chartData.excluded_intervals, onZoom: zoomLinkedCharts };
  }

  function openAlarmDetails(alarm) {
    const details = document.getElementById(`alarm-${chartData.alarms.indexOf(alarm)}`);
    details.open = true;
    details.scrollIntoView();
  }

  function drawWalkForward(node, { walk_forward: series, spec }) {
    const labs = { time: series.time, value: series.lab };
    Charts.drawPrediction(node, {}, { ...series, spec, labs }, { timeScale, height: 300 });
  }

  function drawParityPlot(node, { lab: measured, value: predicted }) {
    const range = [Math.min(...measured), Math.max(...measured)];
    drawChart(node, [
      { x: measured, y: predicted, mode: "markers", marker: { color: COLORS.line, size: 4, opacity: 0.6 }, hoverinfo: "x+y" },
      { x: range, y: range, mode: "lines", line: { color: COLORS.text, width: 1 }, hoverinfo: "skip" },
    ], { height: 280, xaxis: { title: { text: "lab" } }, yaxis: { title: { text: "predicted" } } });
  }

  function drawDelays(node, { name, value: delaysMs }) {
    const maxDelayMs = Math.max(0, ...delaysMs);
    const [unitName, unitMs] = sampleScale
      ? ["samples", sampleScale.period]
      : (DELAY_UNITS.find(([, ms]) => maxDelayMs >= 2 * ms) ?? DELAY_UNITS[1]);
    drawBars(node, { name, value: delaysMs.map((delayMs) => delayMs / unitMs) }, { showValues: true, title: unitName });
  }

  function drawQ2(node, { value: q2, component_count: selectedCount }) {
    const componentCounts = q2.map((_, index) => index + 1);
    const color = componentCounts.map((count) => (count === selectedCount ? COLORS.text : COLORS.pale));
    drawChart(node, [{ type: "bar", x: componentCounts, y: q2, marker: { color }, hovertemplate: "%{y:.3f}<extra></extra>" }], {
      height: 300,
      xaxis: { title: { text: "components" }, dtick: 1, showgrid: false },
      yaxis: { range: [Math.max(Math.min(0, ...q2), -1), 1] },
    });
  }

  /** Draws the scores t1 and t2 of the first two components, with the ellipse of the T² limit. */
  function drawScorePlot(node, { time, t1, t2, abnormal, semi_axes: [radiusX, radiusY], r2x }) {
    function buildTrace(isAbnormal, name, marker) {
      const selectRows = (values) => values.filter((_, index) => abnormal[index] === isAbnormal);
      const text = selectRows(time).map((timestamp) => escapeMarkup(timeScale.formatTime(timestamp)));
      return { x: selectRows(t1), y: selectRows(t2), text, name, marker, mode: "markers", hoverinfo: "text" };
    }
    const buildAxis = (index) => ({ title: { text: `component ${index + 1} (${Math.round(100 * r2x[index])}%)` } });
    const line = { color: COLORS.text, width: 1, dash: "dash" };
    drawChart(node, [
      buildTrace(false, "normal", { color: COLORS.line, size: 3, opacity: 0.5 }),
      buildTrace(true, "abnormal", { color: COLORS.abnormal, size: 6, symbol: "x" }),
    ], {
      height: 300, showlegend: true, xaxis: buildAxis(0), yaxis: buildAxis(1),
      shapes: [{ type: "circle", x0: -radiusX, x1: radiusX, y0: -radiusY, y1: radiusY, line }],
    });
  }

  const resolvePath = (path) => path.split(".").reduce((parent, key) => parent[key], chartData);

  // Keyed by data-chart. Each is called with the node and with the value at its data-path.
  const DRAW_FUNCTIONS = {
    "anomaly-score": (node) =>
      Charts.drawAnomalyScore(node, trend, { ...linkChart(node), alarms: chartData.alarms, onAlarmClick: openAlarmDetails }),
    t2: (node) => Charts.drawControlChart(node, trend, "t2", linkChart(node)),
    spe: (node) => Charts.drawControlChart(node, trend, "spe", linkChart(node)),
    prediction: (node, target) => Charts.drawPrediction(node, trend, trend.targets[target], linkChart(node)),
    classes: (node, target) => Charts.drawClassProbabilities(node, trend, trend.classes[target], linkChart(node)),
    "tag-comparison": (node, tagSeries) => {
      const explanation = resolvePath(node.dataset.path.replace(/\.suspects\.\d+$/, ""));
      Charts.drawTagComparison(node, explanation, tagSeries, { timeScale });
    },
    bars: drawBars,
    vip: (node, bars) => drawBars(node, bars, { thresholds: [1] }),
    errors: (node, bars) => drawBars(node, bars, { showValues: true, isEmphasized: (_, index) => index === 0 }),
    "walk-forward": drawWalkForward,
    parity: drawParityPlot,
    delays: drawDelays,
    q2: drawQ2,
    scores: drawScorePlot,
  };

  /** A chart inside a closed <details> is drawn when that opens. */
  function drawVisibleCharts() {
    for (const node of document.querySelectorAll("[data-chart]:empty")) {
      if (!node.closest("details:not([open])")) DRAW_FUNCTIONS[node.dataset.chart](node, resolvePath(node.dataset.path));
    }
  }

  document.addEventListener("toggle", drawVisibleCharts, true);
  drawVisibleCharts();
})();
