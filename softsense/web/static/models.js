// The Models tab: retrain, compare, promote and roll back.
import * as api from "./api.js";
import { renderAuditRows, renderWarning } from "./components.js";
import {
  h, openDialog, renderActionButton, renderCommentField, renderField, renderPanel, renderTable, showNotice, updateChildren,
} from "./dom.js";
import { formatDuration, formatMessage, formatNumber, formatPercent, formatTimestamp } from "./format.js";
import { createReloader } from "./loading.js";

const REFRESH_INTERVAL_MS = 10e3;
const DAY_SECONDS = 86400;

function renderComparison(comparison) {
  const buildRow = (label, { live, candidate }, formatMetric) => [label, formatMetric(live), formatMetric(candidate)];
  const targetRows = Object.entries(comparison.targets).flatMap(([target, accuracy]) => (accuracy.live.wrong == null ? [
    buildRow(`${target}: RMSE`, accuracy, (metrics) => formatNumber(metrics.rmse)),
    buildRow(`${target}: mean error`, accuracy, (metrics) => formatNumber(metrics.bias)),
    buildRow(`${target}: inside the band`, accuracy, (metrics) => formatPercent(metrics.coverage)),
  ] : [buildRow(`${target}: wrong class`, accuracy, (metrics) => formatPercent(metrics.wrong))]));
  return renderTable([`${formatTimestamp(comparison.from)} to ${formatTimestamp(comparison.to)}`, ">Live", ">Candidate"], [
    ...targetRows,
    buildRow("Abnormal rows", comparison, (metrics) => formatPercent(metrics.abnormal, 1)),
    buildRow("Unknown rows", comparison, (metrics) => formatPercent(metrics.unknown, 1)),
    buildRow("Time in alarm", comparison, (metrics) => formatPercent(metrics.in_alarm, 1)),
    buildRow("Alarms raised", comparison, (metrics) => metrics.alarms),
  ]);
}

export function createModelsView(monitorName) {
  const [liveNode, candidateNode, changesNode] = [h("div"), h("div"), h("div")];
  const summaryNodes = { live: h("details", { hidden: true }), candidate: h("details", { hidden: true }) };
  const node = h("div.columns.models",
    renderPanel("Live model", liveNode, summaryNodes.live),
    renderPanel("Candidate", candidateNode, summaryNodes.candidate),
    renderPanel("Changes", changesNode));
  let training = null; // the retraining in progress
  let requestCounter = 0; // part of the reload key; it changes before and after each request

  async function sendModelChange(body, successMessage) {
    requestCounter += 1;
    await api.post(monitorName, "model-changes", body);
    requestCounter += 1;
    showNotice(successMessage);
  }

  const renderVersion = ({ version, from, to }) => h("p",
    h("b.version", version),
    `, trained on ${formatTimestamp(from)} to ${formatTimestamp(to)}. `,
    h("a", { href: api.buildUrl(monitorName, `models/${version}`) }, "Download"));

  /** The button asks for confirmation in a dialog that shows `renderEffect()`. */
  function renderChangeButton(label, verb, version, renderEffect, successMessage) {
    const submitChange = (values) => sendModelChange({ verb, version, ...values }, successMessage);
    return renderActionButton(label, () => openDialog(`${label}?`, [renderEffect(), renderCommentField()], label, submitChange));
  }

  function openRetrainDialog(schedule) {
    const defaultDays = schedule.history / DAY_SECONDS;
    const submitRetrain = ({ days, alarms, comment }) =>
      sendModelChange({ verb: "retrain", history: `${days}d`, with_alarms: Boolean(alarms), comment }, "Training has started.");
    openDialog("Retrain from stored history", [
      h("p", "The new model runs in shadow, in the place of any other candidate. It goes live only when somebody promotes it."),
      renderField("Days of history",
        h("input", { name: "days", type: "number", min: 0.01, step: "any", value: defaultDays, required: true })),
      h("label.check", h("input", { name: "alarms", type: "checkbox" }),
        "Learn from periods of alarm too, because the plant has changed for good"),
      renderCommentField(),
    ], "Retrain", submitRetrain);
  }

  function renderLiveModel({ live, previous, retrain: schedule }) {
    const renderRollbackEffect = () => h("p", `Model ${previous.version} takes over again from the next row.`);
    return [
      renderVersion(live),
      previous && h("p.muted", `It replaced ${previous.version} on ${formatTimestamp(previous.replaced)}.`),
      h("p.muted", schedule.every ? `A candidate is trained every ${formatDuration(schedule.every)}.` : "No retraining is scheduled."),
      h("div.buttons",
        renderActionButton("Retrain", () => openRetrainDialog(schedule), { disabled: Boolean(training) }),
        previous && renderChangeButton("Roll back", "rollback", previous.version, renderRollbackEffect, "Rolled back.")),
    ];
  }

  function renderCandidate(candidate) {
    const { version, warnings } = candidate;
    const renderPromoteEffect = () => [
      h("p", `Model ${version} takes over from the next row. Active alarms are replaced by its own.`),
      warnings.map(renderWarning),
    ];
    const renderDiscardEffect = () => h("p", "The candidate and its comparison are deleted.");
    return [
      renderVersion(candidate),
      h("p.muted", `Proposed ${formatTimestamp(candidate.proposed)} by ${candidate.who}.`),
      warnings.map(renderWarning),
      h("ul", candidate.findings.map((line) => h("li", line))),
      candidate.comparison && renderComparison(candidate.comparison),
      h("div.buttons",
        !candidate.failure && renderChangeButton("Promote", "promote", version, renderPromoteEffect, "The candidate is live."),
        renderChangeButton("Discard", "discard", version, renderDiscardEffect, "Discarded.")),
    ];
  }

  const reload = createReloader(node, async () => {
    const models = await api.get(monitorName, "models");
    const [lastChange] = models.changes;
    training = models.training;
    updateChildren(liveNode, renderLiveModel(models));
    updateChildren(candidateNode,
      training && h("p", h("b", "Training…"), ` Started ${formatTimestamp(training.since)} by ${training.who}.`),
      !training && lastChange?.refusal && lastChange.what.startsWith("retrain")
        && renderWarning(`Retraining failed: ${lastChange.refusal}`),
      models.candidate ? renderCandidate(models.candidate) : !training && h("p.muted", "There is no candidate."));
    for (const [role, summaryNode] of Object.entries(summaryNodes)) {
      summaryNode.hidden = !models[role];
      updateChildren(summaryNode, h("summary", "Training summary"), h("pre", formatMessage(models[role]?.summary.join("\n") ?? "")));
    }
    updateChildren(changesNode,
      renderTable(["Time", "Who", "What"], renderAuditRows(models.changes), "The model has not been changed here."));
  });

  /** Reloads after every poll while retraining, and otherwise every REFRESH_INTERVAL_MS. */
  function update(monitor) {
    reload(monitor.revision, requestCounter, training ? Date.now() : Math.floor(Date.now() / REFRESH_INTERVAL_MS));
  }

  return { node, update };
}
