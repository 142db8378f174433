// The frame around every tab of one monitor: its name, state, warnings and navigation.
import { buildRoute, renderMonitorState, renderWarning } from "./components.js";
import { h, updateChildren } from "./dom.js";
import { formatTimestamp } from "./format.js";
import { createHealthView } from "./health.js";
import { createJournalView } from "./journal.js";
import { createLabsView } from "./labs.js";
import { createLiveView } from "./live.js";
import { createModelsView } from "./models.js";

const TABS = {
  live: { label: "Live", createView: createLiveView },
  labs: { label: "Lab results", createView: createLabsView },
  journal: { label: "Journal", createView: createJournalView },
  health: { label: "Health", createView: createHealthView },
  models: { label: "Models", createView: createModelsView },
};

/** Like every view, this returns its root `node` and an `update` function, which is called after each poll. */
export function createMonitorView(monitorName, requestedTab) {
  const activeTab = Object.hasOwn(TABS, requestedTab) ? requestedTab : "live";
  const tabView = TABS[activeTab].createView(monitorName);
  const [statusNode, warningsNode] = [h("div.status"), h("div")];
  const banner = h("p.banner", { role: "alert", hidden: true });
  const tabLinks = Object.entries(TABS).map(([tab, { label }]) =>
    h("a", { href: buildRoute(monitorName, tab), "aria-current": tab === activeTab && "page" }, label));
  const heading = h("div.heading", h("h1", monitorName), statusNode, h("nav", tabLinks));
  const node = h("div", heading, banner, warningsNode, tabView.node);

  function update({ monitors }, query) {
    const monitor = monitors.find(({ name }) => name === monitorName);
    // A monitor whose model has never loaded shows only its banner.
    tabView.node.hidden = !(monitor?.period || monitor?.time || monitor?.alarms.length);
    banner.hidden = Boolean(monitor && !monitor.reason);
    if (!monitor) return updateChildren(banner, "There is no monitor of this name.");
    const lastRowTime = monitor.time && formatTimestamp(monitor.time);
    node.classList.toggle("stale", !monitor.current);
    updateChildren(statusNode, renderMonitorState(monitor),
      lastRowTime && h("span.muted", `Last row ${lastRowTime} · model ${monitor.model}`));
    updateChildren(banner, h("b", monitor.state.toUpperCase()), ` ${monitor.reason} `,
      lastRowTime && `Nothing is known after ${lastRowTime}.`);
    updateChildren(warningsNode, monitor.warnings.map(renderWarning));
    if (!tabView.node.hidden) tabView.update(monitor, query);
  }

  return { node, update };
}
