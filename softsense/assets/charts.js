// The Plotly charts of the reports and the operator page. A classic script, not a module, so that a report can inline it.
// A `trend`, `series` or `explanation` is the JSON object of that name in docs/api.md.
globalThis.Charts = (() => {
  const COLORS = {
    text: "#1f2428", line: "#58636d", bar: "#7b8690", pale: "#ccd2d7", grid: "#e0e3e6", abnormal: "#d9480f", uncertain: "#86198f",
  };
  const PRIORITY_STYLES = {
    high: { color: "#c4161c", symbol: "square" },
    medium: { color: "#f0a800", symbol: "triangle-up" },
    low: { color: "#2b6cb0", symbol: "diamond" },
  };
  const DASH_STYLES = ["solid", "dot", "dash", "dashdot", "longdash"];
  const FULL_HEIGHT = { yref: "paper", y0: 0, y1: 1 };
  const MAX_LARGE_LAB_MARKERS = 150;
  const MAX_LINEAR_PEAK_RATIO = 8; // on a linear axis, a higher peak would flatten the limit and everything below it
  // [min tick interval, max tick interval, format]. Intervals are in ms, and "M1" is one month.
  const TICK_FORMATS = [[null, 6e4, "%H:%M:%S"], [6e4, 864e5 - 1, "%H:%M\n%e %b"], [864e5 - 1, "M1", "%e %b"], ["M1", null, "%b %Y"]];
  const DATE_AXIS = {
    type: "date",
    hoverformat: "%e %b %Y, %H:%M:%S",
    tickformatstops: TICK_FORMATS.map(([minInterval, maxInterval, value]) => ({ dtickrange: [minInterval, maxInterval], value })),
  };

  // Text

  /** Plotly parses a subset of HTML in every label, and users' text must stay text. */
  const escapeMarkup = (text) => String(text).replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

  const getExponent = (value) => Math.floor(Math.log10(Math.abs(value)));

  /** Formats `value` with `minDigits` significant digits, or as many more as show two digits of `resolution`. */
  function formatNumber(value, resolution, minDigits = 3) {
    if (value == null) return "–";
    if (!value || !Number.isFinite(value)) return String(value);
    const requiredDigits = resolution ? 2 + getExponent(value) - getExponent(resolution) : 0;
    const digits = Math.max(minDigits, Math.min(requiredDigits, minDigits + 9));
    const isFixedNotation = Math.abs(value) > 1e-6 && Math.abs(value) < 1e15;
    return isFixedNotation ? value.toFixed(Math.max(0, digits - 1 - getExponent(value))) : value.toPrecision(digits);
  }

  // Time scales. `toAxis` maps a timestamp to an x value, and `fromAxis` maps that back to epoch milliseconds.
  // Plotly has no time zones, so its dates are wall-clock times.

  const toEpochMs = (time) => new Date(time).getTime();
  const formatWithoutZone = (epochMs) => new Date(epochMs).toISOString().slice(0, -1);
  const getZoneOffsetMs = (time) => new Date(time).getTimezoneOffset() * 6e4;

  /** Plotly omits trailing zero fields, as in "2025-01-31" and "2025-01-31 06". */
  const toIsoDateTime = (text) => text.replace(" ", "T").replace(/^[\d-]+$/, "$&T00").replace(/T\d\d$/, "$&:00");

  const LOCAL_TIME_SCALE = {
    axis: DATE_AXIS,
    toAxis: (time) => formatWithoutZone(toEpochMs(time) - getZoneOffsetMs(time)),
    fromAxis: (x) => toEpochMs(toIsoDateTime(x)),
  };
  const UTC_TIME_SCALE = {
    axis: DATE_AXIS,
    toAxis: (time) => formatWithoutZone(toEpochMs(time)),
    fromAxis: (x) => toEpochMs(`${toIsoDateTime(x)}Z`),
    formatTime: (time) => time.slice(0, 16).replace("T", " "),
  };

  /** Returns the scale for data without timestamps, which numbers samples from 1. `origin` and `period` are in ms. */
  function createSampleScale({ origin, period }) {
    const toAxis = (time) => (toEpochMs(time) - origin) / period + 1;
    return {
      axis: { type: "linear" },
      toAxis,
      fromAxis: (x) => origin + (x - 1) * period,
      formatTime: (time) => `sample ${toAxis(time)}`,
    };
  }

  // Traces. Each has `time` instead of `x`, which drawTimeSeries computes.

  const buildHoverTemplate = (name, format = ".4~g") => `%{x}<br>${name} %{y:${format}}<extra></extra>`;

  const buildLineTrace = (time, y, name, style) => ({
    time, y, name, mode: "lines", line: { color: COLORS.line, width: 1.3, ...style }, hovertemplate: buildHoverTemplate(name, ".6~g"),
  });

  const buildLimitTrace = (time, y, name) => ({
    ...buildLineTrace(time, y, name, { color: COLORS.text, width: 1, dash: "dash" }), hovertemplate: null, hoverinfo: "skip",
  });

  /** Marks the rows of `series` that have a value and satisfy `isSelected(rowIndex)`. */
  function buildMarkerTrace(series, isSelected, name, marker) {
    const rowIndices = [...series.time.keys()].filter((index) => series.value[index] != null && isSelected(index));
    return {
      time: rowIndices.map((index) => series.time[index]),
      y: rowIndices.map((index) => series.value[index]),
      rowIndices, name, marker, mode: "markers", hovertemplate: buildHoverTemplate(name, ".6~g"),
    };
  }

  function buildLabTrace(labs) {
    const [size, width] = labs.time.length > MAX_LARGE_LAB_MARKERS ? [4, 0.7] : [8, 1.5];
    return buildMarkerTrace(labs, () => true, "lab", { color: "#fff", size, line: { color: COLORS.text, width } });
  }

  /** Builds one polygon for each contiguous segment, so that the prediction interval does not bridge a gap. */
  function buildIntervalTrace({ time, low, high }) {
    const trace = {
      time: [], y: [], name: "95% band", mode: "none", fill: "toself", fillcolor: "rgba(88,99,109,.2)", hoverinfo: "skip",
    };
    let segment = [];
    for (let rowIndex = 0; rowIndex <= time.length; rowIndex++) {
      if (low[rowIndex] != null) segment.push(rowIndex);
      else if (segment.length) {
        const reversedSegment = [...segment].reverse();
        trace.time.push(...[...segment, ...reversedSegment, segment[0]].map((index) => time[index]));
        trace.y.push(...segment.map((index) => high[index]), ...reversedSegment.map((index) => low[index]), null);
        segment = [];
      }
    }
    return trace;
  }

  const buildVerticalLine = (x, dash) => ({ ...FULL_HEIGHT, type: "line", x0: x, x1: x, line: { color: COLORS.text, width: 1, dash } });

  // Charts

  /** Draws or updates a chart, with `layout` applied over the shared defaults. */
  function drawChart(node, traces, { xaxis, yaxis, ...layout }) {
    const axisDefaults = { gridcolor: COLORS.grid, linecolor: COLORS.pale, zeroline: false };
    node.style.height = `${layout.height}px`;
    Plotly.react(node, traces, {
      margin: { l: 56, r: 12, t: layout.showlegend ? 26 : 8, b: 40 },
      font: { family: getComputedStyle(node).fontFamily, size: 11, color: COLORS.text },
      paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", showlegend: false, hovermode: "closest",
      legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", itemclick: false, itemdoubleclick: false },
      hoverlabel: { bgcolor: "#fff", bordercolor: COLORS.line, font: { color: COLORS.text } },
      xaxis: { ...axisDefaults, ...xaxis },
      yaxis: { ...axisDefaults, automargin: !yaxis?.title, ...yaxis },
      ...layout,
    }, { displayModeBar: false, responsive: true, showTips: false, doubleClick: "autosize" });
  }

  function replaceListener(node, eventName, listener) {
    node.removeAllListeners(eventName);
    node.on(eventName, listener);
  }

  /**
   * Draws `traces` against time, and shades the `off` and `unknown` intervals of `trend`.
   * `options` has `timeScale` and, optionally, `range`, `height`, `excludedIntervals` (also shaded), `markedTime`,
   * `onPointClick(time)`, `onAlarmClick(alarm)` and `onZoom(range)`, where a null range resets the zoom.
   */
  function drawTimeSeries(node, trend, traces, layout, options) {
    const { timeScale, range, markedTime, onPointClick, onAlarmClick, onZoom } = options;
    const buildShading = (intervals, fillcolor, name) => (intervals ?? []).map(([start, end], index) => ({
      ...FULL_HEIGHT, type: "rect", x0: timeScale.toAxis(start), x1: timeScale.toAxis(end), layer: "below",
      fillcolor, line: { width: 1, color: fillcolor }, name, showlegend: index === 0,
    }));
    const shapes = [
      ...buildShading(options.excludedIntervals, "#e4e7ea", "left out"),
      ...buildShading(trend.off, "#cdd2d7", "not running"),
      ...buildShading(trend.unknown, "#ecd0ee", "unknown"),
      ...(layout.shapes ?? []),
    ];
    if (markedTime) shapes.push(buildVerticalLine(timeScale.toAxis(markedTime), "dot"));
    for (const trace of traces) Object.assign(trace, { x: trace.time.map(timeScale.toAxis), customdata: trace.time });
    drawChart(node, traces, {
      ...layout, shapes, height: options.height ?? layout.height, showlegend: true, hoverdistance: 40,
      // The axis is fixed on a touch screen, where a drag has to scroll the page.
      xaxis: { ...timeScale.axis, range: range?.map(timeScale.toAxis), fixedrange: matchMedia("(pointer: coarse)").matches },
      yaxis: { fixedrange: true, ...layout.yaxis },
    });
    replaceListener(node, "plotly_click", ({ points: [point] }) => {
      const alarm = point.data.meta?.alarms[point.pointIndex];
      if (alarm) onAlarmClick?.(alarm);
      else onPointClick?.(point.customdata);
    });
    replaceListener(node, "plotly_relayout", (change) => {
      if (change["xaxis.autorange"]) onZoom?.(null);
      else if ("xaxis.range[0]" in change) onZoom?.([change["xaxis.range[0]"], change["xaxis.range[1]"]].map(timeScale.fromAxis));
    });
  }

  /** Draws a numeric target: its prediction and interval, the lab results, and the specification limits. */
  function drawPrediction(node, trend, series, options) {
    const { time, value, quality, labs, spec: [lowerLimit, upperLimit] } = series;
    const timeRange = time.length ? [time[0], time.at(-1)] : [];
    const isOffSpec = (index) => value[index] < (lowerLimit ?? -Infinity) || value[index] > (upperLimit ?? Infinity);
    const isUncertain = (index) => quality?.[index] === "uncertain";
    const limits = [lowerLimit, upperLimit].filter((limit) => limit != null);
    drawTimeSeries(node, trend, [
      buildIntervalTrace(series),
      buildLineTrace(time, value, "predicted", { color: COLORS.text }),
      buildMarkerTrace(series, isUncertain, "uncertain", { color: COLORS.uncertain, size: 3 }),
      buildMarkerTrace(series, isOffSpec, "off spec", { color: PRIORITY_STYLES.high.color, size: 5, symbol: "x" }),
      buildLabTrace(labs),
      ...limits.map((limit, index) => ({ ...buildLimitTrace(timeRange, [limit, limit], "spec"), showlegend: index === 0 })),
    ], { height: 280 }, options);
  }

  function drawClassProbabilities(node, trend, seriesByClass, options) {
    const lineTraces = Object.entries(seriesByClass).map(([className, { time, value }], index) => ({
      ...buildLineTrace(time, value, escapeMarkup(className), { dash: DASH_STYLES[index % DASH_STYLES.length] }),
      hovertemplate: buildHoverTemplate("%{fullData.name}", ".0%"),
    }));
    const labTraces = Object.entries(seriesByClass).map(([className, series]) => ({
      ...buildLabTrace(series.labs), text: escapeMarkup(className), hovertemplate: "%{x}<br>lab: %{text}<extra></extra>",
    }));
    const legendTrace = labTraces.find((trace) => trace.time.length);
    for (const trace of labTraces) Object.assign(trace, { name: "the lab's class", showlegend: trace === legendTrace });
    const layout = { height: 220, yaxis: { range: [-0.05, 1.05], tickformat: ".0%" } };
    drawTimeSeries(node, trend, [...lineTraces, ...labTraces], layout, options);
  }

  /** Draws `series` against `limits`, one for each row. `extraTraces` may use the hidden axis y2, from 0 to 1. */
  function drawSeriesWithLimit(node, trend, series, name, limits, extraTraces, options) {
    const exceedsLimit = (index) => series.value[index] > limits[index];
    const violations = buildMarkerTrace(series, exceedsLimit, "beyond limit", { color: COLORS.abnormal, size: 5, symbol: "x" });
    const { suspect: topContributors } = series;
    if (topContributors) {
      violations.text = violations.rowIndices.map((index) => escapeMarkup(topContributors[index] ?? ""));
      violations.hovertemplate = buildHoverTemplate(`%{text}: ${name}`);
    }
    const [maxValue, maxLimit] = [series.value, limits].map((values) => Math.max(0, ...values) || 1);
    const yaxis = maxValue > MAX_LINEAR_PEAK_RATIO * maxLimit
      ? { type: "log", range: [Math.log10(maxLimit / 20), Math.log10(maxValue * 2.5)], dtick: 1, tickformat: "~g" }
      : { type: "linear", range: [0, Math.max(maxValue, maxLimit) * 1.25] };
    const yaxis2 = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
    drawTimeSeries(node, trend, [
      { ...buildLineTrace(series.time, series.value, name, { width: 1 }), showlegend: false },
      buildLimitTrace(series.time, limits, "limit"),
      violations,
      ...extraTraces,
    ], { height: 180, yaxis, yaxis2 }, options);
  }

  /** Draws the anomaly score, with a clickable marker for each of `options.alarms`. */
  function drawAnomalyScore(node, trend, options) {
    const alarms = options.alarms ?? [];
    const getStyles = (property) => alarms.map((alarm) => PRIORITY_STYLES[alarm.priority][property]);
    const alarmTrace = {
      time: alarms.map((alarm) => alarm.time), y: alarms.map(() => 0.94), yaxis: "y2", meta: { alarms },
      name: "alarm", mode: "markers",
      marker: { size: 12, color: getStyles("color"), symbol: getStyles("symbol"), line: { color: COLORS.text, width: 1 } },
      text: alarms.map((alarm) => alarm.kind), hovertemplate: "%{x}<br>%{text} alarm<extra></extra>",
    };
    drawSeriesWithLimit(node, trend, trend.health, "anomaly score", trend.health.time.map(() => 1), [alarmTrace], options);
  }

  /** `statistic` is "t2" or "spe". */
  function drawControlChart(node, trend, statistic, options) {
    const series = trend[statistic];
    drawSeriesWithLimit(node, trend, series, statistic === "t2" ? "T²" : "SPE", series.limit, [], options);
  }

  /** Draws the observed and expected values of `tagSeries`, which is one of `explanation.suspects`. */
  function drawTagComparison(node, explanation, tagSeries, options) {
    const traces = [
      buildLineTrace(explanation.window, tagSeries.expected, "expected", { color: COLORS.line, dash: "dot" }),
      buildLineTrace(explanation.window, tagSeries.observed, "observed", { color: COLORS.text, width: 1.6 }),
    ];
    const layout = { height: 210, yaxis: { ticksuffix: ` ${escapeMarkup(tagSeries.unit)}` } };
    drawTimeSeries(node, {}, traces, layout, { markedTime: explanation.time, ...options });
  }

  const abbreviateLabel = (label) => (label.length > 26 ? `${label.slice(0, 12)}…${label.slice(-13)}` : label);

  /**
   * Draws horizontal bars, the first on top, with error bars of ± `margin` and a dashed line at each of `thresholds`.
   * Without `barColors`, a bar is pale unless `isEmphasized(value, index)`; by default, pale if its error bar includes 0.
   */
  function drawBars(node, { name: labels, value: values, margin: margins }, options = {}) {
    const { thresholds = [], showValues, title, barColors } = options;
    const isEmphasized = options.isEmphasized ?? ((value, index) => !margins || Math.abs(value) > margins[index]);
    const y = [...labels.keys()];
    const maxValue = Math.max(...values, ...thresholds, 0) || 1;
    drawChart(node, [{
      type: "bar", orientation: "h", x: values, y,
      hovertext: labels.map(escapeMarkup), hovertemplate: "%{hovertext}: %{x:.3~g}<extra></extra>",
      marker: { color: barColors ?? values.map((value, index) => (isEmphasized(value, index) ? COLORS.bar : COLORS.pale)) },
      error_x: { array: margins, visible: Boolean(margins), color: COLORS.text, thickness: 1, width: 3 },
      texttemplate: showValues ? "%{x:.3~g}" : "", textposition: "outside", cliponaxis: false,
    }], {
      height: 56 + (labels.length > 8 ? 19 : 28) * labels.length, bargap: 0.3,
      xaxis: { zeroline: true, fixedrange: true, title: { text: title }, range: showValues ? [0, 1.2 * maxValue] : undefined },
      yaxis: {
        tickvals: y, ticktext: labels.map(abbreviateLabel).map(escapeMarkup), ticklabelstandoff: 4,
        autorange: "reversed", showgrid: false, fixedrange: true,
      },
      shapes: thresholds.map((x) => buildVerticalLine(x, "dash")),
    });
  }

  return {
    COLORS, LOCAL_TIME_SCALE, UTC_TIME_SCALE, createSampleScale, escapeMarkup, formatNumber, buildLineTrace, buildLimitTrace,
    drawChart, drawTimeSeries, drawPrediction, drawClassProbabilities, drawAnomalyScore, drawControlChart, drawTagComparison,
    drawBars,
  };
})();
