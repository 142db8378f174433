// Text formatting. Times are shown in the browser's time zone, on a 24-hour clock.

const MAX_AGE_WITHOUT_YEAR_MS = 180 * 864e5;
const DURATION_UNITS = [[86400, "d"], [3600, "h"], [60, "min"]];
const TIME_OPTIONS = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const DATE_FORMATS = {
  withoutYear: new Intl.DateTimeFormat(undefined, { day: "numeric", month: "short", ...TIME_OPTIONS }),
  withYear: new Intl.DateTimeFormat(undefined, { year: "numeric", day: "numeric", month: "short", ...TIME_OPTIONS }),
  timeOfDay: new Intl.DateTimeFormat(undefined, { ...TIME_OPTIONS, second: "2-digit", timeZoneName: "short" }),
};

export const { formatNumber } = Charts;
export const formatPercent = (fraction, digits = 0) => (fraction == null ? "–" : `${(100 * fraction).toFixed(digits)}%`);
export const formatCount = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
export const formatTimeOfDay = (timestamp) => DATE_FORMATS.timeOfDay.format(new Date(timestamp));

export function formatTimestamp(timestamp) {
  if (!timestamp) return "never";
  const date = new Date(timestamp);
  const isRecent = Math.abs(Date.now() - date) < MAX_AGE_WITHOUT_YEAR_MS;
  return DATE_FORMATS[isRecent ? "withoutYear" : "withYear"].format(date);
}

export function formatDuration(seconds) {
  const [unitSeconds, unit] = DURATION_UNITS.find(([minSeconds]) => seconds >= minSeconds) ?? [1, "s"];
  return `${+(seconds / unitSeconds).toFixed(1)} ${unit}`;
}

/** Adapts a message that was written for a terminal: UTC becomes local time, and a command becomes its button. */
export const formatMessage = (message) => message
  .replace(/(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d(?::\d\d)?)(?: UTC|Z)/g, (match, date, time) =>
    (Date.parse(`${date}T${time}Z`) ? formatTimestamp(`${date}T${time}Z`) : match))
  .replace("run `softsense accept`", "press “Accept as normal”");
