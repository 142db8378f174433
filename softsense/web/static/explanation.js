// The panel with the tag contributions of one row: an alarm's, a clicked point's, or the newest.
import * as api from "./api.js";
import { buildRoute, renderPriorityBadge } from "./components.js";
import { h, updateChildren } from "./dom.js";
import { formatMessage, formatNumber, formatTimestamp } from "./format.js";
import { createReloader, loadPlotly } from "./loading.js";

const DEVIATION_THRESHOLD = 3; // standard deviations, as in analysis/explanation.py

function renderContributions({ contributions, blamed: topContributor }, plottedTags, onSelectTag) {
  if (!contributions.length) return h("p", "This row was not scored.");
  const maxDeviation = Math.max(2 * DEVIATION_THRESHOLD, ...contributions.map(({ deviation }) => Math.abs(deviation)));
  const rows = contributions.map(({ tag, unit, description, observed, expected, deviation }) => {
    const magnitude = Math.abs(deviation);
    const bar = h(`i.${tag === topContributor || magnitude > DEVIATION_THRESHOLD ? "abnormal" : ""}`);
    bar.style.width = `${(100 * magnitude) / maxDeviation}%`;
    // The residual, or one standard deviation if that is larger, sets the number of digits.
    const resolution = magnitude ? (observed - expected) / Math.min(magnitude, 1) : 0;
    return h("tr", { "aria-current": plottedTags.includes(tag) && "true" },
      h("td",
        h("button.tag", { onclick: () => onSelectTag(tag), title: "Show its trend" }, tag),
        Boolean(description) && h("p.muted", description)),
      h("td.number", observed == null ? "missing" : `${formatNumber(observed, resolution)} ${unit}`),
      h("td.number", formatNumber(expected, resolution)),
      h("td.number", magnitude ? `${deviation > 0 ? "+" : "−"}${magnitude.toFixed(1)} σ` : "not used"),
      h("td.bar", bar));
  });
  const numericHeadings = ["Observed", "Expected", "Deviation"].map((heading) => h("th.number", heading));
  return h("div.scroll", h("table.contributions", h("tr", h("th", "Tag"), numericHeadings, h("th")), rows));
}

const renderAlarmHistory = (alarm) => [
  h("h3", "History of this alarm"),
  alarm.events.map((event) => h("p.event",
    h("time", formatTimestamp(event.time)),
    " ",
    event.change === "raised" ? renderPriorityBadge(event, "raised") : h("b", event.change),
    ` ${formatMessage(event.message)}`)),
];

export function createExplanationPanel(monitorName) {
  const [headingNode, contributionsNode, chartsNode, historyNode] = [h("div"), h("div"), h("div"), h("div")];
  const node = h("section.panel.explanation", headingNode, contributionsNode, chartsNode, historyNode);
  let selectedTag = null;
  let lastQueryString, lastUpdateArguments;

  function drawTagCharts(explanation, tagSeries) {
    while (chartsNode.children.length < tagSeries.length) chartsNode.append(h("figure", h("figcaption"), h("div.chart")));
    [...chartsNode.children].forEach((figure, index) => {
      const series = tagSeries[index];
      figure.hidden = !series;
      if (!series) return;
      updateChildren(figure.firstChild, h("h3", series.tag), h("span.muted", "against what the other tags implied"));
      Charts.drawTagComparison(figure.lastChild, explanation, series, { timeScale: Charts.LOCAL_TIME_SCALE, height: 180 });
    });
  }

  const reload = createReloader(node, async (alarmId, time, tag) => {
    const alarm = alarmId && (await api.get(monitorName, `alarms/${encodeURIComponent(alarmId)}`));
    const explanation = alarm ? alarm.explanation : await api.get(monitorName, "explanation", time ? { time } : {});
    const tagExplanation = explanation && tag && (await api.get(monitorName, "explanation", { time: explanation.time, tag }));
    await loadPlotly();
    if (!node.isConnected) return;
    const tagSeries = tagExplanation ? tagExplanation.suspects.slice(0, 1) : (explanation?.suspects ?? []);
    const title = alarm ? `Cause of the ${alarm.kind} alarm` : time ? "At the chosen time" : "Newest row";
    updateChildren(headingNode,
      h("div.title", h("h2", title), (alarmId || time) && h("a", { href: buildRoute(monitorName) }, "Back to now")),
      h("p.muted",
        formatTimestamp(explanation?.time ?? alarm.raised),
        explanation && ` · ${explanation.results.status} · model ${explanation.model}`),
      explanation?.blamed && h("p.top-contributor", "Top contributor: ", h("b", explanation.blamed)),
      explanation?.target && h("p", `Any tag beyond ${DEVIATION_THRESHOLD} σ comes first, `
        + `then the strongest inputs of ${explanation.target}. See which of them moved.`),
      alarm && !explanation && h("p", formatMessage(alarm.message)));
    const plottedTags = tagSeries.map((series) => series.tag);
    updateChildren(contributionsNode, explanation && renderContributions(explanation, plottedTags, selectTag));
    drawTagCharts(explanation, tagSeries);
    updateChildren(historyNode, alarm && renderAlarmHistory(alarm));
  });

  function selectTag(tag) {
    selectedTag = tag;
    update(...lastUpdateArguments);
  }

  function update(monitor, query) {
    lastUpdateArguments = [monitor, query];
    if (lastQueryString !== String(query)) {
      lastQueryString = String(query);
      selectedTag = null;
      // On a narrow screen this panel is far below the chart that was clicked.
      if (lastQueryString && node.offsetWidth > innerWidth * 0.7) node.scrollIntoView();
    }
    reload(query.get("alarm"), query.get("time"), selectedTag, monitor.time, monitor.revision);
  }

  return { node, update };
}
