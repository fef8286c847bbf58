// The page's view as URL fragment parameters, so that reloading, sharing and Back all restore it.
//
// Days and hours are absolute, so a shared address still means the same time in a later issue. Defaults are omitted,
// so a bookmark of the current conditions follows the forecast.

import { selectLanguage } from "./localization.js";

const STORAGE_KEY = "smokecal place";

/** Return the UTC end of the hour at `lead`, as YYYYMMDDHH. */
function formatHour(forecast, lead) {
  return new Date((forecast.data.issueTime + 3600 * lead) * 1000).toISOString().slice(0, 13).replace(/\D/g, "");
}

function parsePeriod(forecast, parameters) {
  const hours = Array.from({ length: forecast.leadCount }, (_, lead) => formatHour(forecast, lead));
  const day = forecast.listDays().find(({ index }) => forecast.data.dates[index] === parameters.get("day"));
  const lead = hours.indexOf(parameters.get("hour"));
  if (day) return { type: "day", index: day.index };
  return lead >= 0 || parameters.has("layer") ? { type: "hour", lead: Math.max(lead, 0) } : { type: "now" };
}

/** Return the key or name of the location in `fragment`, or null. */
export const parseLocationKey = (fragment) => new URLSearchParams(fragment.slice(1)).get("place");

/** Return the `{period, layer, view, showFires, language}` in `fragment`; invalid values are ignored. */
export function parseFragment(forecast, fragment) {
  const parameters = new URLSearchParams(fragment.slice(1));
  const language = selectLanguage(forecast.data.languages, parameters.get("lang"));
  const [latitude, longitude, zoom] = (parameters.get("view") ?? "").split(",").map(Number);
  return {
    period: parsePeriod(forecast, parameters),
    layer:
      Object.keys(forecast.data.texts[language].layers).find((layer) => layer === parameters.get("layer")) ??
      "calibrated",
    view: [latitude, longitude, zoom].every(Number.isFinite) ? { latitude, longitude, zoom } : undefined,
    showFires: parameters.get("fires") !== "off",
    language,
  };
}

/** Return the fragment that the two parsers read back as `state`. */
export function formatFragment(forecast, { location, period, layer, view, showFires, language }) {
  const parameters = {
    place: location?.key,
    day: period.type === "day" && forecast.data.dates[period.index],
    hour: period.lead > 0 && formatHour(forecast, period.lead),
    layer: period.type === "hour" && layer,
    view: view && `${view.latitude.toFixed(4)},${view.longitude.toFixed(4)},${view.zoom.toFixed(2)}`,
    fires: !showFires && "off",
    lang: language !== selectLanguage(forecast.data.languages) && language,
  };
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  return `${query}`.replaceAll("%3A", ":").replaceAll("%2C", ",");
}

/** Return the key of the location last chosen in this browser, or null if storage is empty or blocked. */
export function loadLocationKey() {
  try {
    return localStorage.getItem(STORAGE_KEY);
  } catch {
    return null;
  }
}

export function saveLocationKey(key) {
  try {
    localStorage.setItem(STORAGE_KEY, key);
  } catch {
    // Storage is blocked; the address still holds the location.
  }
}
