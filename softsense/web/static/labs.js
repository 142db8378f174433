// The Lab results tab: enter, correct and withdraw results.
import * as api from "./api.js";
import { renderWarning } from "./components.js";
import {
  h, openDialog, renderActionButton, renderField, renderForm, renderPanel, renderSelect, renderTable, showNotice,
  updateChildren,
} from "./dom.js";
import { formatNumber, formatTimestamp } from "./format.js";
import { createReloader } from "./loading.js";

const OUTLIER_THRESHOLD = 3; // half-widths of the prediction interval

/** Rounds to seven digits, because a historian's float32 95.2 arrives as 95.19999694824219. */
const formatResult = ({ qualifier, value }) => qualifier + (typeof value === "number" ? +value.toPrecision(7) : value);

/** "95,2" has a decimal comma. "1,250" is ambiguous, so it is left for the daemon to reject. */
const normalizeDecimalComma = (text) =>
  (/[1-9]\d*,\d{3}\s*$/.test(text) ? text : text.replace(/^([\s<>=+-]*\d+),(\d+\s*)$/, "$1.$2"));

export function createLabsView(monitorName) {
  const [formNode, resultsNode] = [h("div"), h("div")];
  const node = h("div.columns.labs",
    h("div.action", renderPanel("Enter a result", formNode)),
    renderPanel("Latest results", resultsNode));
  let targets, periodSeconds;

  async function sendResult(target, time, value, successMessage) {
    await api.post(monitorName, "lab-results", { target, time, value });
    showNotice(successMessage);
  }

  /** Returns the reasons to ask for confirmation, which catch a mistyped decimal point or date. */
  async function findEntryWarnings(target, time, value, previousResult) {
    const from = new Date(Date.parse(time) - 1000 * periodSeconds).toISOString();
    const series = (await api.get(monitorName, "trend", { from, to: time })).targets[target];
    const predicted = series?.value.at(-1);
    const halfWidth = series?.high.at(-1) - predicted;
    const isOutlier = predicted != null && Math.abs(value - predicted) > OUTLIER_THRESHOLD * halfWidth;
    return [
      previousResult && `This replaces the result ${formatResult(previousResult)}.`,
      series && predicted == null && "There is no prediction for that time, so the result may teach the soft sensor nothing.",
      isOutlier && `The prediction for that time was ${formatNumber(predicted, halfWidth)}.`,
    ].filter(Boolean);
  }

  async function submitEntry({ target, time: localTime, value: text }) {
    // The form's time is in the browser's zone. It is sent as UTC, because the API reads a time without a zone as UTC.
    const enteredTime = new Date(localTime).toISOString();
    const resultsInMinute = await api.get(monitorName, "lab-results", { time: enteredTime });
    const previousResult = resultsInMinute.find((result) => result.target === target && result.value != null);
    const time = previousResult?.time ?? enteredTime; // the lab's timestamp may have seconds, which the form lacks
    const value = normalizeDecimalComma(text);
    async function saveResult() {
      await sendResult(target, time, value, `Saved: ${target} ${value}`);
      formNode.querySelector("[name=value]").value = "";
    }
    const warnings = await findEntryWarnings(target, time, Number(value), previousResult);
    if (!warnings.length) return saveResult();
    const summary = h("p", `${target} = ${value}, sampled ${formatTimestamp(time)}.`);
    openDialog("Please check this result", [summary, warnings.map(renderWarning)], "Save", saveResult);
  }

  function renderEntryForm() {
    const [hintNode, classList] = [h("span"), h("datalist", { id: "classes" })];
    const targetSelect = renderSelect("target", targets.map(({ name }) => [name, name]));
    function updateHint() {
      const { classes } = targets[targetSelect.selectedIndex];
      updateChildren(classList, classes?.map((value) => h("option", { value })));
      updateChildren(hintNode,
        classes ? `Give one of ${classes.join(", ")}.` : "For a result below a detection limit, write <0.05.");
    }
    targetSelect.onchange = updateHint;
    updateHint();
    return renderForm([
      renderField("Quality", targetSelect),
      renderField("Sample drawn at (local time)", h("input", { name: "time", type: "datetime-local", required: true })),
      renderField("Result", h("input", { name: "value", list: "classes", required: true, autocomplete: "off", maxlength: 100 })),
      classList,
      h("p.muted", hintNode, " To correct a result, enter it again with the same time."),
    ], h("button.primary", "Save"), submitEntry);
  }

  function openWithdrawDialog(result) {
    const { target, time } = result;
    const text = `${target} = ${formatResult(result)}, sampled ${formatTimestamp(time)}. The soft sensor will unlearn it.`;
    openDialog("Withdraw this result?", h("p", text), "Withdraw", () => sendResult(target, time, null, "Withdrawn."));
  }

  const reload = createReloader(node, async () => {
    const rows = (await api.get(monitorName, "lab-results")).map((result) => [
      [h("time", { datetime: result.time }, formatTimestamp(result.time)), " ", h("span.muted", result.target)],
      result.value == null ? "withdrawn" : formatResult(result),
      result.who ?? "lab",
      result.value != null && renderActionButton("Withdraw", () => openWithdrawDialog(result)),
    ]);
    updateChildren(resultsNode, renderTable(["Sample", ">Result", "Entered by", ""], rows, "No results yet."));
  });

  function update(monitor) {
    const currentTargets = monitor.targets.map(({ name, classes }) => ({ name, classes }));
    periodSeconds = monitor.period;
    if (JSON.stringify(currentTargets) !== JSON.stringify(targets)) {
      targets = currentTargets;
      formNode.replaceChildren(targets.length ? renderEntryForm() : h("p.muted", "This monitor has no soft sensor."));
    }
    reload(monitor.revision);
  }

  return { node, update };
}
