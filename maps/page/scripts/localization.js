// Text in the reader's language, from the phrases and preformatted strings that payload.py embeds.

import { computeDistanceKm, toConcentration } from "./forecast.js";

const MAX_LANDMARK_DISTANCE_KM = 25;
const QUANTIZATION_ERROR = 1 / 3000; // of a location's concentration, on the log scale
const LARGE_AGE_UNITS = Object.entries({ year: 8766, day: 24 }); // in hours; one is used from an age of two units

/** Return `requested` if the page has that language, else the browser's preference, else the page's first language. */
export function selectLanguage(available, requested) {
  const preferences = [requested, ...navigator.languages.map((tag) => tag.slice(0, 2))];
  return preferences.find((code) => available.includes(code)) ?? available[0];
}

/** Format a log-scale value in µg/m³, with one decimal below 100. It is truncated, as in the published tables. */
export function formatConcentration(logValue) {
  const truncated = Math.floor(10 * toConcentration(logValue + QUANTIZATION_ERROR)) / 10;
  return truncated.toFixed(truncated < 100 ? 1 : 0);
}

/** Format a probability to the nearest 5%, and never as certain. */
export function formatPercent(probability) {
  const percent = 5 * Math.round(probability * 20);
  return { 0: "<5%", 100: ">95%" }[percent] ?? `${percent}%`;
}

export class Localizer {
  constructor(forecast, language) {
    this.forecast = forecast;
    this.language = language;
    this.text = forecast.data.texts[language];
  }

  /** The start of each lead, as a time of day in the selected time zone. */
  get hourStarts() {
    return this.text.hourStarts[this.forecast.timezoneIndex];
  }

  /** The date and time range of each lead, in the selected time zone. */
  get hourRanges() {
    return this.text.hours[this.forecast.timezoneIndex];
  }

  /** The `[lead, label]` at which each day starts, in the selected time zone. */
  get dayTicks() {
    return this.text.dayTicks[this.forecast.timezoneIndex];
  }

  /** Return the phrase `key` with each `{name}` replaced by `values[name]`. */
  translate(key, values = {}) {
    return this.text.phrases[key].replace(/{(\w+)}/g, (_, name) => values[name]);
  }

  /** Translate the elements marked with `data-text` (content) or `data-label` (accessible name). */
  translateDocument() {
    document.documentElement.lang = this.language;
    for (const element of document.querySelectorAll("[data-text]")) {
      element.textContent = this.translate(element.dataset.text);
    }
    for (const element of document.querySelectorAll("[data-label]")) {
      element.setAttribute("aria-label", this.translate(element.dataset.label));
    }
  }

  /** Return "Today", "Tomorrow" or the weekday of an item of `Forecast.listDays`. */
  formatDay({ index, offset }) {
    const key = ["today", "tomorrow"][offset];
    return key ? this.translate(key) : this.text.days[index].weekday;
  }

  /** Return "Now", or "At issue" once the forecast is stale. */
  formatCurrentPeriod() {
    return this.translate(this.forecast.isStale() ? "at_issue" : "now");
  }

  /** Return a median with its 90% interval, from log-scale `{median, below, above}`. */
  formatEstimate({ median, below, above }) {
    return this.translate("estimate", {
      value: formatConcentration(median),
      low: Math.round(toConcentration(median - below)),
      high: Math.round(toConcentration(median + above)),
    });
  }

  formatCoordinates({ latitude, longitude }) {
    const [north, south, east, west] = this.translate("compass");
    const formatAngle = (degrees, hemisphere) => `${Math.abs(degrees).toFixed(2)}°${hemisphere}`;
    const latitudeText = formatAngle(latitude, latitude < 0 ? south : north);
    return `${latitudeText} ${formatAngle(longitude, longitude < 0 ? west : east)}`;
  }

  /** Return a location's name. A grid cell is named after the nearest town, or by its coordinates. */
  formatName(location) {
    if (location.kind !== "point") return location.fullName;
    const town = this.forecast.findNearest(location, this.forecast.settlements, MAX_LANDMARK_DISTANCE_KM);
    return town ? this.translate("near", { name: town.fullName }) : this.formatCoordinates(location);
  }

  /** Return a monitor's name, with its distance from `location` if that is 1 km or more. */
  formatMonitor(monitor, location) {
    const km = Math.round(computeDistanceKm(monitor, location));
    return km ? this.translate("monitor_distance", { name: monitor.name, km }) : monitor.name;
  }

  /** Return the sentence on a monitor that is not reporting normally, or undefined. */
  getMonitorNotice(monitor) {
    return this.text.monitorNotices.find(([index]) => index === monitor?.index)?.[1];
  }

  /** Return the warning that the forecast is out of date, or "" while it is current. */
  formatStaleWarning() {
    if (!this.forecast.isStale()) return "";
    const ageHours = this.forecast.getAgeHours();
    const [unit, unitHours] = LARGE_AGE_UNITS.find(([, hours]) => ageHours >= 2 * hours) ?? ["hour", 1];
    const age = new Intl.RelativeTimeFormat(this.language).format(-Math.floor(ageHours / unitHours), unit);
    return this.translate("stale", { age });
  }
}
