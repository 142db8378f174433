// The Health tab: diagnostics of the monitor itself, which are drift, accuracy, alarm rates and delivery.
import { renderAcceptButton } from "./alarms.js";
import * as api from "./api.js";
import { renderWarning } from "./components.js";
import {
  h, openDialog, renderActionButton, renderCommentField, renderPanel, renderTable, renderToggleButtons, showNotice,
  updateChildren,
} from "./dom.js";
import { formatCount, formatDuration, formatNumber, formatPercent, formatTimestamp } from "./format.js";
import { createReloader, loadPlotly, purgeCharts } from "./loading.js";

const SPANS = [["7d", "7 d"], ["30d", "30 d"], ["365d", "1 y"]];
const REFRESH_INTERVAL_MS = 30e3;
const { COLORS, LOCAL_TIME_SCALE: timeScale } = Charts;

function renderUndoButton(monitorName) {
  async function undoAccept(values) {
    await api.post(monitorName, "actions", { verb: "undo", ...values });
    showNotice("The last accept is undone.");
  }
  return renderActionButton("Undo the last accept", () =>
    openDialog("Restore the previous baseline?", renderCommentField(), "Undo", undoAccept));
}

function drawDrift(node, monitorName, drift) {
  if (!drift) {
    const text = "Adaptation is off, so the monitor keeps its trained normal. Drift shows as abnormal rows.";
    return updateChildren(node, h("p", text));
  }
  const chart = h("div.chart");
  const hasDrifted = drift.distances.some(Boolean);
  const reference = `from the ${drift.against} normal ${drift.time ? `by ${formatTimestamp(drift.time)}` : "at its start"}`;
  node.replaceChildren(
    hasDrifted
      ? h("p.muted", `How far the monitor had followed each tag ${reference}. The dashed line raises an alarm.`)
      : h("p", `The monitor had followed no tag away ${reference}.`),
    chart,
    h("div.buttons", renderAcceptButton(monitorName), drift.against === "accepted" && renderUndoButton(monitorName)),
  );
  if (!hasDrifted) return;
  Charts.drawBars(chart, { name: drift.tags, value: drift.distances }, {
    thresholds: [drift.limit],
    showValues: true,
    title: "standard deviations",
    barColors: drift.distances.map((distance) => (distance > drift.limit ? COLORS.abnormal : COLORS.bar)),
  });
}

function drawAccuracy(node, accuracyByTarget, range) {
  node.replaceChildren(Object.keys(accuracyByTarget).length ? "" : h("p.muted", "This monitor has no soft sensor."));
  for (const [target, accuracy] of Object.entries(accuracyByTarget)) {
    const { results: resultCount, rmse, bias, coverage, wrong: errorRate } = accuracy;
    const { trained: validationError, over_time: history, left_out: outlierCount } = accuracy;
    const isRegression = errorRate == null;
    const metrics = isRegression
      ? `RMSE ${formatNumber(rmse)}, mean error ${formatNumber(bias)}, ${formatPercent(coverage)} inside the 95% band`
      : `${formatPercent(errorRate)} in the wrong class`;
    const summary = resultCount ? `${formatCount(resultCount, "lab result")}: ${metrics}.` : "No lab results in this period.";
    const chart = h("div.chart");
    node.append(h("h3", target), h("p", summary), chart);
    if (outlierCount) {
      chart.before(renderWarning(`Lab results left out as isolated outliers: ${outlierCount}. Check them for typos.`));
    }
    if (!resultCount) continue;
    const [errors, errorName] = isRegression ? [history.rmse, "RMSE"] : [history.wrong, "error rate"];
    const traces = [
      { ...Charts.buildLineTrace(history.time, errors, errorName), mode: "lines+markers" },
      Charts.buildLimitTrace(range, [validationError, validationError], "at commissioning"),
    ];
    const yaxis = { range: [0, 1.3 * Math.max(validationError, ...errors) || 1] };
    Charts.drawTimeSeries(chart, {}, traces, { height: 220, yaxis }, { timeScale, range });
  }
}

function drawAlarmRates(node, { alarms, statuses }, range) {
  const rowCount = Object.values(statuses).reduce((sum, count) => sum + count, 0);
  if (!rowCount) return updateChildren(node, h("p.muted", "No rows in this period."));
  const rate = alarms.per_day == null ? " in less than a day" : `, or ${+alarms.per_day.toFixed(2)} a day`;
  const budget = `The budget for false ones is ${+alarms.budget_per_day.toFixed(2)} a day.`;
  const statusFractions = Object.entries(statuses).map(([status, count]) => `${formatPercent(count / rowCount, 1)} ${status}`);
  const frequentAlarms = alarms.most_frequent.map(({ tag, kind, raised }) => [tag || "–", kind, raised]);
  const chart = h("div.chart");
  node.replaceChildren(
    h("p", `${formatCount(alarms.raised, "alarm")}${rate}. ${budget}`),
    h("p.muted", `Rows: ${statusFractions.join(", ")}.`),
    chart,
    renderTable(["Most frequent", "Kind", ">Alarms"], frequentAlarms, ""),
  );
  const histogram = {
    type: "bar", time: alarms.time, y: alarms.counts, name: `alarms in ${formatDuration(alarms.width)}`,
    offset: 0, width: 900 * alarms.width, marker: { color: COLORS.bar }, // 90% of the bin, from seconds to ms
  };
  const maxCount = Math.max(...alarms.counts, 2);
  const yaxis = { range: [0, maxCount * 1.1], dtick: Math.ceil(maxCount / 4) };
  Charts.drawTimeSeries(chart, {}, [histogram], { height: 180, yaxis }, { timeScale, range });
}

function renderConnections({ sources, outputs }) {
  const sourceRows = Object.entries(sources).map(([role, error]) => [role, error ? renderWarning(error) : "connected"]);
  const outputRows = outputs.map(({ name, fault: error, last_rejection: rejection, ...counts }) => [
    name,
    [
      error ? renderWarning(error) : "delivering",
      rejection && renderWarning(`Rejected ${formatTimestamp(rejection.time)}: ${rejection.reason}`),
    ],
    ...[counts.rows_waiting, counts.events_waiting, counts.rejected].map((count) => count.toLocaleString()),
  ]);
  return [
    renderTable(["Source", "State"], sourceRows),
    renderTable(["Output", "State", ">Rows waiting", ">Events waiting", ">Rejected"], outputRows, "No outputs are configured."),
  ];
}

export function createHealthView(monitorName) {
  const [spansNode, driftNode, accuracyNode, ratesNode, connectionsNode] = [h("div.spans"), h("div"), h("div"), h("div"), h("div")];
  const node = h("div", spansNode, h("div.columns",
    renderPanel("Drift", driftNode),
    renderPanel("Accuracy against the lab", accuracyNode),
    renderPanel("Alarm rate", ratesNode),
    renderPanel("Sources and outbox", connectionsNode)));
  let selectedSpan = "30d";
  let lastMonitor;

  const reload = createReloader(node, async (span) => {
    const [diagnostics] = await Promise.all([api.get(monitorName, "health", { span }), loadPlotly()]);
    if (!node.isConnected) return;
    const range = [diagnostics.from, diagnostics.to];
    purgeCharts(node);
    drawDrift(driftNode, monitorName, diagnostics.drift);
    drawAccuracy(accuracyNode, diagnostics.accuracy, range);
    drawAlarmRates(ratesNode, diagnostics, range);
    updateChildren(connectionsNode, renderConnections(diagnostics));
  });

  function selectSpan(span) {
    selectedSpan = span;
    update(lastMonitor);
  }

  function update(monitor) {
    lastMonitor = monitor;
    updateChildren(spansNode, renderToggleButtons(SPANS, selectedSpan, selectSpan));
    reload(selectedSpan, monitor.revision, monitor.state === "stale", Math.floor(Date.now() / REFRESH_INTERVAL_MS));
  }

  return { node, update };
}
