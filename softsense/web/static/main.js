// Entry point: selects the view from the URL fragment, polls the daemon, and shows a banner while it is unreachable.
import * as api from "./api.js";
import { isUnacknowledged, renderPriorityBadge } from "./components.js";
import { h, updateChildren } from "./dom.js";
import { formatCount, formatTimeOfDay, formatTimestamp } from "./format.js";
import { loadPlotly, purgeCharts } from "./loading.js";
import { createMonitorView } from "./monitor.js";
import { createOverviewView } from "./overview.js";

const MIN_POLL_INTERVAL_MS = 2000;
// The interval grows with the monitor count, or a few open pages would slow the daemon of a large fleet.
const POLL_INTERVAL_PER_MONITOR_MS = 6;

const getElement = (id) => document.getElementById(id);
let view, route, overview, pollTimer;
let pollCount = 0;

/** A malformed percent escape, as in a truncated URL, is left as it is. */
function decodeSegment(segment) {
  try {
    return decodeURIComponent(segment);
  } catch {
    return segment;
  }
}

function applyRoute() {
  const [path, queryString] = location.hash.slice(2).split("?");
  const [, monitorName, tab = "live"] = path.split("/").map(decodeSegment);
  if (route?.monitorName !== monitorName || route?.tab !== tab) {
    purgeCharts(document);
    document.querySelector("dialog").close();
    view = monitorName ? createMonitorView(monitorName, tab) : createOverviewView();
    document.querySelector("main").replaceChildren(view.node);
  }
  route = { monitorName, tab, query: new URLSearchParams(queryString) };
  if (overview) updatePage();
}

const listUnacknowledgedAlarms = (monitors) => monitors.flatMap((monitor) => monitor.alarms).filter(isUnacknowledged);

function updatePage() {
  const { monitors, user, time } = overview;
  const alarmCount = listUnacknowledgedAlarms(monitors).length;
  const otherMonitors = route.monitorName ? monitors.filter((monitor) => monitor.name !== route.monitorName) : [];
  const otherAlarms = listUnacknowledgedAlarms(otherMonitors);
  document.title = `${alarmCount ? `(${alarmCount}) ` : ""}${route.monitorName ?? "All monitors"} · softsense`;
  document.body.classList.toggle("view-only", !user.may_act);
  updateChildren(getElement("other-alarms"),
    otherAlarms.length > 0 && renderPriorityBadge(otherAlarms[0], `${formatCount(otherAlarms.length, "alarm")} elsewhere`));
  updateChildren(getElement("user"), user.name, !user.may_act && " (view only)");
  updateChildren(getElement("clock"), formatTimeOfDay(time));
  view.update(overview, route.query);
}

/** Shows the banner for `error`, or hides it if `error` is null. */
function setConnectionError(error) {
  const banner = getElement("connection-error");
  document.body.classList.toggle("disconnected", Boolean(error));
  banner.hidden = !error;
  if (!error) return;
  const reason = error instanceof api.ApiError ? error.message : "The daemon does not answer.";
  updateChildren(banner, h("b", "NO CONNECTION"), ` ${reason} `,
    overview && `This is the state as of ${formatTimestamp(overview.time)}.`);
  if (overview) {
    // No view may keep showing the state "normal".
    overview.monitors = overview.monitors.map((monitor) => ({ ...monitor, state: "no connection", current: false, reason: "" }));
    updatePage();
  }
  document.title = "NO CONNECTION · softsense";
}

async function pollOverview() {
  clearTimeout(pollTimer);
  const pollNumber = ++pollCount;
  const { value: response, reason: error } = (await Promise.allSettled([api.getOverview()]))[0];
  if (pollNumber !== pollCount) return; // a later poll has started
  const monitorCount = response?.monitors.length ?? 0;
  pollTimer = setTimeout(pollOverview, Math.max(MIN_POLL_INTERVAL_MS, POLL_INTERVAL_PER_MONITOR_MS * monitorCount));
  setConnectionError(error);
  if (response) {
    overview = response;
    updatePage();
  }
}

/** The first click of a double-click can move another control under the pointer: the next alarm's, or a dialog's. */
function ignoreRepeatedClick(event) {
  if (event.detail < 2 || !event.target.closest("button, a, dialog input")) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", ignoreRepeatedClick, { capture: true });
addEventListener("hashchange", applyRoute);
addEventListener("commandsent", pollOverview);
document.addEventListener("visibilitychange", pollOverview);
applyRoute();
// Preload Plotly for the first click. If that fails, the view that needs it reports the error.
pollOverview().then(loadPlotly).catch(() => {});
