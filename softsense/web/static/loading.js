// Asynchronous loading: of Plotly, and of the data of each panel.
import { h } from "./dom.js";

let plotlyPromise;

/** Loads Plotly once. It is loaded on demand because it is large, and the alarm list must not wait for it. */
export function loadPlotly() {
  plotlyPromise ??= new Promise((resolve, reject) => {
    function handleError() {
      plotlyPromise = null;
      reject(new Error("The charts could not be loaded."));
    }
    document.head.append(h("script", { src: "static/plotly.min.js", onload: resolve, onerror: handleError }));
  });
  return plotlyPromise;
}

/** Removes the event listeners and state of every Plotly chart under `node`. */
export function purgeCharts(node) {
  for (const chart of node.querySelectorAll(".js-plotly-plot")) Plotly.purge(chart);
}

/**
 * Returns a function `reload(...key)` that calls `load(...key)` whenever the key has changed, one call at a time.
 * The key must be JSON-serializable. If `load` fails, `node` shows the error, and the next `reload` retries.
 */
export function createReloader(node, load) {
  const errorBanner = h("p.banner", { role: "alert", hidden: true });
  let loadedKey, requestedKey, isLoading;
  node.prepend(errorBanner);
  return async (...key) => {
    requestedKey = JSON.stringify(key);
    if (isLoading || document.body.classList.contains("disconnected")) return;
    isLoading = true;
    try {
      while (loadedKey !== requestedKey && node.isConnected) {
        const loadingKey = requestedKey;
        await load(...JSON.parse(loadingKey));
        loadedKey = loadingKey;
        errorBanner.hidden = true;
      }
    } catch (error) {
      loadedKey = null;
      errorBanner.textContent = `This part is not up to date. ${error.message}`;
      errorBanner.hidden = false;
    }
    isLoading = false;
  };
}
