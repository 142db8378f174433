// The Journal tab: the monitor's events, and the audit log of users' requests.
import * as api from "./api.js";
import { buildRoute, renderAuditRows, renderPriorityBadge } from "./components.js";
import { h, renderPanel, renderTable, updateChildren } from "./dom.js";
import { formatMessage, formatTimestamp } from "./format.js";
import { createReloader } from "./loading.js";

const PAGE_SIZE = 100;

function renderEventRow(monitorName, event) {
  const [timeNode, message] = [h("time", formatTimestamp(event.time)), formatMessage(event.message)];
  if (event.change === "raised") {
    const alarmLink = h("a", { href: buildRoute(monitorName, "live", { alarm: event.id }) }, message);
    return [timeNode, renderPriorityBadge(event, event.kind), alarmLink];
  }
  const text = [!event.message.startsWith(event.tag) && event.tag, message].filter(Boolean).join(": ");
  return [timeNode, event.kind, [h("b", event.change), ` ${text}`]];
}

export function createJournalView(monitorName) {
  const [eventsNode, auditNode] = [h("div"), h("div")];
  const node = h("div.columns.journal", renderPanel("Alarms and events", eventsNode), renderPanel("Who did what", auditNode));
  let pageCursor = null; // the page lists the events before this event number; null is the newest page
  let revision;

  const reload = createReloader(node, async (before) => {
    const [events, auditEntries] = await Promise.all([
      api.get(monitorName, "events", { limit: PAGE_SIZE, ...(before && { before }) }),
      api.get(monitorName, "audit"),
    ]);
    const rows = events.map((event) => renderEventRow(monitorName, event));
    updateChildren(eventsNode,
      renderTable(["Time", "Kind", "What"], rows, "Nothing has happened yet."),
      h("div.buttons",
        before && h("button", { onclick: () => showPage(null) }, "Newest"),
        events.length === PAGE_SIZE && h("button", { onclick: () => showPage(events.at(-1).number) }, "Older")));
    updateChildren(auditNode, renderTable(["Time", "Who", "What"], renderAuditRows(auditEntries), "Nobody has done anything yet."));
  });

  function showPage(cursor) {
    pageCursor = cursor;
    reload(pageCursor, revision);
  }

  function update(monitor) {
    revision = monitor.revision;
    showPage(pageCursor);
  }

  return { node, update };
}
