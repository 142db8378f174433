// The Live tab: the alarm list, the trends, and the explanation of the selected alarm or point.
import { renderAlarmList } from "./alarms.js";
import * as api from "./api.js";
import { buildRoute, renderAnomalyGauge, renderPrediction } from "./components.js";
import { h, renderToggleButtons, updateChildren } from "./dom.js";
import { createExplanationPanel } from "./explanation.js";
import { formatTimestamp } from "./format.js";
import { createReloader, loadPlotly } from "./loading.js";

const HOUR_MS = 36e5;
const REORDER_LOCK_MS = 700;
const TYPICAL_CHART_WIDTH_PIXELS = 1500;
const SPANS = [[2, "2 h"], [8, "8 h"], [24, "1 d"], [168, "7 d"], [720, "30 d"], [8760, "1 y"]]; // [hours, label]

function renderSpecification({ spec: [low, high] = [] }) {
  if (low == null && high == null) return null;
  return h("span.muted", `spec ${low == null ? `≤ ${high}` : high == null ? `≥ ${low}` : `${low} to ${high}`}`);
}

export function createLiveView(monitorName) {
  const [alarmsPanel, spansNode, chartsNode] = [h("section.panel.alarms"), h("div.spans"), h("div")];
  const trendsPanel = h("section.panel.trends", spansNode, chartsNode);
  const explanationPanel = createExplanationPanel(monitorName);
  const figuresByKey = new Map();
  let spanHours = 24;
  let zoomRange = null;
  let listedIds = [];
  let monitor, query, unlockTimer;

  /** Disables the buttons briefly: a click just after a reordering was aimed at the alarm that was there before. */
  function lockIfReordered(ids) {
    if (listedIds.some((id, index) => index < ids.length && id !== ids[index])) {
      alarmsPanel.classList.add("locked");
      clearTimeout(unlockTimer);
      unlockTimer = setTimeout(() => alarmsPanel.classList.remove("locked"), REORDER_LOCK_MS);
    }
    listedIds = ids;
  }

  function getFigure(key) {
    if (!figuresByKey.has(key)) figuresByKey.set(key, h("figure", h("figcaption"), h("div.chart", { "data-chart": key })));
    return figuresByKey.get(key);
  }

  const getChart = (key) => getFigure(key).lastChild;

  function updateFigures() {
    const captionsByKey = [
      ...monitor.targets.map((target) => [
        `target ${target.name}`,
        [h("h2", target.name), renderPrediction(target, monitor), renderSpecification(target)],
      ]),
      ["anomaly-score", [h("h2", "Anomaly score"), renderAnomalyGauge(monitor), h("span.muted", "above 1 is abnormal")]],
      ["t2", [h("h2", "T²"), h("span.muted", "distance from the usual operating point")]],
      ["spe", [h("h2", "SPE"), h("span.muted", "disagreement between the tags")]],
    ];
    for (const [key, caption] of captionsByKey) updateChildren(getFigure(key).firstChild, caption);
    const figures = captionsByKey.map(([key]) => getFigure(key));
    if (figures.some((figure, index) => figure !== chartsNode.children[index])) chartsNode.replaceChildren(...figures);
  }

  function drawTrend(trend) {
    const alarms = trend.alarms.map((alarm) => ({ ...alarm, time: alarm.raised }));
    const [start, end] = [trend.from, trend.to].map(Date.parse);
    const options = {
      timeScale: Charts.LOCAL_TIME_SCALE,
      range: [start, end + (zoomRange ? 0 : (end - start) / 60)],
      markedTime: query.get("time") ?? alarms.find((alarm) => alarm.id === query.get("alarm"))?.time,
      onPointClick: (time) => (location.hash = buildRoute(monitorName, "live", { time })),
      onAlarmClick: (alarm) => (location.hash = buildRoute(monitorName, "live", { alarm: alarm.id })),
      onZoom: (range) => selectTimeRange(spanHours, range?.map((time) => new Date(time).toISOString())),
    };
    for (const [target, series] of Object.entries(trend.targets)) {
      Charts.drawPrediction(getChart(`target ${target}`), trend, series, options);
    }
    for (const [target, seriesByClass] of Object.entries(trend.classes)) {
      Charts.drawClassProbabilities(getChart(`target ${target}`), trend, seriesByClass, options);
    }
    Charts.drawAnomalyScore(getChart("anomaly-score"), trend, { ...options, alarms });
    for (const statistic of ["t2", "spe"]) Charts.drawControlChart(getChart(statistic), trend, statistic, options);
  }

  const reload = createReloader(trendsPanel, async (trendQuery) => {
    const [trend] = await Promise.all([api.get(monitorName, "trend", trendQuery), loadPlotly()]);
    if (trendsPanel.isConnected) drawTrend(trend);
  });

  function selectTimeRange(hours, range = null) {
    spanHours = hours;
    zoomRange = range;
    refreshTrend();
  }

  function refreshTrend() {
    updateChildren(spansNode,
      renderToggleButtons(SPANS, zoomRange ? null : spanHours, (hours) => selectTimeRange(hours)),
      zoomRange
        ? h("b.uncertain", `Not live: ${formatTimestamp(zoomRange[0])} to ${formatTimestamp(zoomRange[1])}`)
        : h("span.muted", "Click a point to see why. Drag to zoom."));
    if (!monitor.time) return;
    const newestTime = Date.parse(monitor.time);
    // A span is fetched again only once it has advanced by about one pixel.
    const endKey = zoomRange
      ? Math.min(newestTime, Date.parse(zoomRange[1]))
      : Math.floor(newestTime / (spanHours * HOUR_MS / TYPICAL_CHART_WIDTH_PIXELS));
    const trendQuery = zoomRange ? { from: zoomRange[0], to: zoomRange[1] } : { span: `${spanHours}h` };
    reload(trendQuery, endKey, monitor.revision, String(query));
  }

  function update(currentMonitor, currentQuery) {
    [monitor, query] = [currentMonitor, currentQuery];
    trendsPanel.hidden = explanationPanel.node.hidden = !monitor.time;
    lockIfReordered(monitor.alarms.map((alarm) => alarm.id));
    updateChildren(alarmsPanel, renderAlarmList(monitor, query.get("alarm")));
    updateFigures();
    refreshTrend();
    if (monitor.time) explanationPanel.update(monitor, query);
  }

  return { node: h("div.live", alarmsPanel, explanationPanel.node, trendsPanel), update };
}
