// The table of all monitors, in the daemon's order: the most urgent first.
import {
  buildRoute, isUnacknowledged, renderAnomalyGauge, renderMonitorState, renderPrediction, renderPriorityBadge, renderWarning,
} from "./components.js";
import { h, updateChildren } from "./dom.js";
import { formatCount, formatMessage, formatTimestamp } from "./format.js";

const HEADINGS = ["State", "Monitor", "Alarms", "Predictions", "Anomaly score"];

function formatAlarmCounts(alarms) {
  const counts = {
    cleared: alarms.filter((alarm) => alarm.state === "returned").length,
    unacknowledged: alarms.filter(isUnacknowledged).length,
    shelved: alarms.filter((alarm) => alarm.state === "shelved").length,
  };
  const nonzeroCounts = Object.entries(counts).filter(([, count]) => count);
  return [formatCount(alarms.length, "alarm"), ...nonzeroCounts.map(([label, count]) => `${count} ${label}`)].join(", ");
}

function renderAlarmCell({ name, alarms, reason }) {
  const reasonNode = Boolean(reason) && h("p.uncertain", reason);
  if (!alarms.length) return reasonNode || h("span.muted", "none");
  const [topAlarm] = alarms;
  return [
    reasonNode,
    h(`a.alarm-link.${topAlarm.state}`, { href: buildRoute(name, "live", { alarm: topAlarm.id }) },
      renderPriorityBadge(topAlarm, topAlarm.kind), " ", formatMessage(topAlarm.message)),
    h("p.muted", formatAlarmCounts(alarms)),
  ];
}

const renderCells = (monitor) => [
  h("div", renderMonitorState(monitor)),
  h("div", h("a.name", { href: buildRoute(monitor.name) }, monitor.name), h("p.muted", formatTimestamp(monitor.time))),
  h("div.wide", renderAlarmCell(monitor)),
  h("div.wide", monitor.targets.map((target) => h("p", `${target.name} `, renderPrediction(target, monitor)))),
  h("div.wide", renderAnomalyGauge(monitor)),
];

export function createOverviewView() {
  const warningsNode = h("div");
  const table = h("section.panel.overview", h("div.row.headings", HEADINGS.map((heading) => h("div", heading))));

  function update({ monitors }) {
    updateChildren(warningsNode, [...new Set(monitors.flatMap((monitor) => monitor.warnings))].map(renderWarning));
    while (table.children.length <= monitors.length) table.append(h("div.row"));
    while (table.children.length > monitors.length + 1) table.lastChild.remove();
    monitors.forEach((monitor, index) => updateChildren(table.children[index + 1], renderCells(monitor)));
  }

  return { node: h("div", warningsNode, table), update };
}
