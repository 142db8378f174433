// Components that several views share.
import { h } from "./dom.js";
import { formatMessage, formatNumber, formatTimestamp } from "./format.js";

/** Returns the URL fragment of one tab of a monitor. */
export const buildRoute = (monitorName, tab = "live", query) =>
  `#/monitors/${encodeURIComponent(monitorName)}/${tab}${query ? `?${new URLSearchParams(query)}` : ""}`;

export const isUnacknowledged = (alarm) => ["unacknowledged", "returned"].includes(alarm.state);
export const renderPriorityBadge = (alarm, text = alarm.priority) => h(`span.priority.${alarm.priority}`, text);
export const renderWarning = (text) => h("p.warning", formatMessage(text));

export function renderMonitorState({ state, current: isCurrent, alarms }) {
  if (!isCurrent || state === "unknown") return h("span.state.unknown", `? ${state}`);
  const urgentAlarm = alarms.find((alarm) => alarm.active && alarm.state !== "shelved" && alarm.priority !== "low");
  if (urgentAlarm) return h(`span.state.priority.${urgentAlarm.priority}`, "alarm");
  // A single abnormal row is common, so it has no background colour until it has raised an alarm.
  return h(`span.state.${state}`, { off: "not running", abnormal: "! abnormal" }[state] ?? state);
}

export function renderPrediction(target, { current: isCurrent, state }) {
  const { value, low, high, quality, spec: [lowerLimit, upperLimit] = [] } = target;
  const text = target.classes ? (value ?? "–") : formatNumber(value, high - low);
  const isOffSpec = value != null && (value < (lowerLimit ?? -Infinity) || value > (upperLimit ?? Infinity));
  const isDegraded = state !== "off" && quality !== "good";
  return h("span.prediction",
    h(isCurrent ? "b" : "s", text),
    value != null && !target.classes && h("span.muted", ` ± ${formatNumber((high - low) / 2, 0, 2)}`),
    isCurrent && isOffSpec && h("span.priority.high", "off spec"),
    isCurrent && isDegraded && h("span.uncertain", quality === "uncertain" ? "? uncertain" : "no prediction"),
  );
}

/** Renders the anomaly score as a bar from 0 to 2, so that the limit is at its middle. */
export function renderAnomalyGauge({ health: anomalyScore, current: isCurrent }) {
  const bar = h(`i.${anomalyScore > 1 ? "abnormal" : ""}`);
  bar.style.width = `${isCurrent ? Math.min(50 * (anomalyScore ?? 0), 100) : 0}%`;
  const text = anomalyScore == null ? "–" : anomalyScore.toFixed(anomalyScore < 10 ? 2 : 0);
  const title = "The largest ratio of a monitoring statistic to its limit. Above 1 is abnormal.";
  return h("span.gauge", { title }, h("span", bar), h(isCurrent ? "b" : "s", text));
}

export const renderAuditRows = (entries) =>
  entries.map(({ time, who: user, what: description, refusal: rejectionReason }) => [
    h("time", formatTimestamp(time)),
    user,
    [formatMessage(description), rejectionReason && renderWarning(`Refused: ${rejectionReason}`)],
  ]);
