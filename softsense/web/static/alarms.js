// The alarm list, and the operator's actions on each alarm.
import * as api from "./api.js";
import { buildRoute, isUnacknowledged, renderPriorityBadge } from "./components.js";
import {
  h, openDialog, renderActionButton, renderCommentField, renderField, renderSelect, showError, showNotice,
} from "./dom.js";
import { formatCount, formatMessage, formatTimestamp } from "./format.js";

const MAX_ALARMS_WITHOUT_SUMMARY = 3;
const SHELVING_DURATIONS = [["1h", "1 hour"], ["8h", "8 hours"], ["1d", "1 day"], ["7d", "7 days"]];

export function renderAlarmList({ name: monitorName, alarms, current: isCurrent }, selectedId) {
  if (!alarms.length) return h("p.muted", isCurrent ? "No alarms." : "No alarms are known.");
  const rows = alarms.map((alarm) =>
    h(`div.alarm.${alarm.state}`, { "data-id": alarm.id, "aria-current": alarm.id === selectedId && "true" },
      h("div", renderPriorityBadge(alarm), ` ${alarm.kind}`, h("time", formatTimestamp(alarm.raised))),
      h("a.alarm-link", { href: buildRoute(monitorName, "live", { alarm: alarm.id }), title: "Show the cause" },
        formatMessage(alarm.message)),
      h("span.alarm-state", formatAlarmState(alarm)),
      h("div.buttons", renderAlarmButtons(monitorName, alarm)),
    ));
  return [alarms.length > MAX_ALARMS_WITHOUT_SUMMARY && renderAlarmSummary(monitorName, alarms), rows];
}

export function renderAcceptButton(monitorName) {
  const text = "The monitor will take the way that the plant runs now as normal, and stop alarming on it. "
    + "Do this only if the change was meant. The Health tab can undo it.";
  async function acceptBaseline(values) {
    await api.post(monitorName, "actions", { verb: "accept", ...values });
    showNotice("Accepted as normal.");
  }
  return renderActionButton("Accept as normal", () =>
    openDialog("Accept the present as normal?", [h("p", text), renderCommentField()], "Accept", acceptBaseline));
}

/** Only cleared alarms can be acknowledged in bulk: the operator has to read an active one. */
function renderAlarmSummary(monitorName, alarms) {
  const clearedIds = alarms.filter((alarm) => alarm.state === "returned").map((alarm) => alarm.id);
  const activeCount = alarms.filter((alarm) => alarm.active).length;
  const acknowledgeAlarm = (id) => api.post(monitorName, "actions", { verb: "acknowledge", alarm: id });
  const acknowledgeCleared = () => Promise.all(clearedIds.map(acknowledgeAlarm)).catch(showError);
  // With the ids in an attribute, updateChildren replaces the button, and so its handler, when they change.
  return h("div.alarm-summary", { "data-ids": clearedIds.join() },
    h("b", `${formatCount(alarms.length, "alarm")}, ${activeCount} still active`),
    clearedIds.length > 1 && renderActionButton(`Acknowledge the ${clearedIds.length} that have cleared`, acknowledgeCleared));
}

function formatAlarmState({ state, shelved_until: shelvedUntil }) {
  if (state === "shelved") return shelvedUntil ? `shelved until ${formatTimestamp(shelvedUntil)}` : "shelved";
  return state === "returned" ? "cleared, unacknowledged" : state;
}

function renderAlarmButtons(monitorName, alarm) {
  const sendAction = (verb, values) => api.post(monitorName, "actions", { verb, alarm: alarm.id, ...values });
  const renderMessage = () => h("p", formatMessage(alarm.message));

  function openShelveDialog() {
    const durationField = renderField("For", renderSelect("duration", SHELVING_DURATIONS, "8h"));
    const fields = [renderMessage(), durationField, renderCommentField()];
    openDialog("Shelve this alarm", fields, "Shelve", (values) => sendAction("shelve", values));
  }

  function openCommentDialog() {
    const fields = [renderMessage(), renderCommentField(true)];
    openDialog("Comment on this alarm", fields, "Save", (values) => sendAction("comment", values));
  }

  const canAcceptBaseline = alarm.active && (alarm.kind === "drift" || alarm.message.includes("softsense accept"));
  return [
    isUnacknowledged(alarm)
      && renderActionButton("Acknowledge", () => sendAction("acknowledge").catch(showError), { class: "action primary" }),
    alarm.state === "shelved"
      ? renderActionButton("Unshelve", () => sendAction("unshelve").catch(showError))
      : renderActionButton("Shelve", openShelveDialog),
    renderActionButton("Comment", openCommentDialog),
    canAcceptBaseline && renderAcceptButton(monitorName),
  ];
}
