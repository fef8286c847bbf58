// One location's card: its NowCast AQI, the next days, what to expect and what to do. components.html has its markup.

import { createElement, getElement, preserveFocus, setChildren } from "./dom.js";
import { formatConcentration, formatPercent } from "./localization.js";

const createParagraph = (text, className) => text && createElement("p", { class: className }, text);

/** Return a colored element with an official AQI and category, or a gray one if there is no forecast. */
export function createAqiChip(localizer, { aqi, category, edit, unconfirmed }) {
  const createChip = (className, number, label) =>
    createElement(
      "span",
      { class: `chip ${className}` },
      createElement("b", {}, number),
      " ",
      createElement("span", {}, label),
    );
  if (unconfirmed >= 0) return createChip("unconfirmed", "?", localizer.translate("unconfirmed_short"));
  if (Number.isNaN(category)) return createChip("unknown", "–", localizer.translate("no_forecast"));
  const chip = createChip(`aqi-${category}`, `${aqi}`, localizer.text.phrases.short_categories[category]);
  if (edit >= 0) {
    const label = localizer.translate("edit_mark");
    chip.append(createElement("i", { class: "edit-mark", role: "img", "aria-label": label }));
  }
  return chip;
}

/** Return the `{className, number, label, caption}` that display an outlook's `current` row. */
function describeCurrent(localizer, { aqi, category, isMeasured, unconfirmed }) {
  if (unconfirmed >= 0) {
    const caption = `${formatConcentration(unconfirmed)} µg/m³`;
    return { className: "unconfirmed", number: "?", label: localizer.translate("unconfirmed"), caption };
  }
  if (Number.isNaN(category)) {
    return { className: "unknown", number: "–", label: localizer.translate("no_current"), caption: "NowCast" };
  }
  const caption = localizer.translate(isMeasured ? "source_measured" : "source_estimated");
  return { className: `aqi-${category}`, number: aqi, label: localizer.text.categories[category], caption };
}

export class LocationCard {
  #location;
  #localizer;
  #openPeriod; // "now" or a day's index, while its concentrations are displayed
  #openTopic;

  /** `onOpenPeriod` receives the period whose concentrations the reader opens. */
  constructor(onOpenPeriod) {
    this.onOpenPeriod = onOpenPeriod;
    getElement("current").addEventListener("click", () => this.#togglePeriod("now"));
    for (const button of getElement("topics").children) {
      button.addEventListener("click", () => {
        this.#openTopic = this.#openTopic === button.value ? undefined : button.value;
        this.#update();
      });
    }
  }

  render(localizer, location) {
    this.#localizer = localizer;
    this.#location = location;
    this.#update();
  }

  #togglePeriod(period) {
    this.#openPeriod = this.#openPeriod === period ? undefined : period;
    this.#update();
    if (this.#openPeriod === undefined) return;
    this.onOpenPeriod?.(period === "now" ? { type: "now" } : { type: "day", index: period });
  }

  #update() {
    const localizer = this.#localizer;
    const location = this.#location;
    const { forecast, text } = localizer;
    const outlook = forecast.getOutlook(location);
    const days = forecast.listDays();
    const monitor = forecast.findMonitor(location);
    getElement("name").textContent = localizer.formatName(location);
    getElement("kind").textContent =
      location.kind === "point" ? localizer.formatCoordinates(location) : (text.phrases[`kind_${location.kind}`] ?? "");
    this.#renderCurrent(outlook.current);
    preserveFocus(() =>
      setChildren(getElement("days"), ...days.map((day) => this.#createDayButton(day, outlook.days[day.index]))),
    );
    const details = this.#openPeriod === undefined ? [] : this.#listDetails(outlook, monitor);
    setChildren(getElement("details"), ...details.map((line) => createParagraph(line)));
    getElement("trend").textContent = outlook.trend[localizer.language];
    setChildren(
      getElement("card-notices"),
      createParagraph(monitor?.isWarning && localizer.getMonitorNotice(monitor), "notice warning"),
      ...this.#createEditNotices(outlook, days),
    );
    this.#renderAdvice(outlook, days);
  }

  #renderCurrent(current) {
    const localizer = this.#localizer;
    const { className, number, label, caption } = describeCurrent(localizer, current);
    getElement("current").className = className;
    getElement("current").setAttribute("aria-expanded", this.#openPeriod === "now");
    getElement("current-aqi").textContent = number;
    getElement("current-category").textContent = label;
    getElement("current-caption").textContent = `${localizer.formatCurrentPeriod()} · ${caption}`;
  }

  #createDayButton(day, dayOutlook) {
    const attributes = {
      id: `day-${day.index}`,
      "aria-expanded": this.#openPeriod === day.index,
      "aria-controls": "details",
      onclick: () => this.#togglePeriod(day.index),
    };
    return createElement(
      "button",
      attributes,
      createElement("span", {}, this.#localizer.formatDay(day)),
      " ",
      createAqiChip(this.#localizer, dayOutlook),
    );
  }

  /** Return the lines of concentrations, ranges and chances for the open period. */
  #listDetails(outlook, monitor) {
    const localizer = this.#localizer;
    const location = this.#location;
    const { text } = localizer;
    if (this.#openPeriod === "now") {
      const { median, isMeasured } = outlook.current;
      return [
        median >= 0 && localizer.translate("detail_nowcast", { value: formatConcentration(median) }),
        isMeasured && monitor
          ? `${localizer.translate("measured_at", { monitor: localizer.formatMonitor(monitor, location) })}.`
          : localizer.translate("detail_estimated"),
        !monitor?.isWarning && localizer.getMonitorNotice(monitor),
      ];
    }
    const day = outlook.days[this.#openPeriod];
    const date = text.days[this.#openPeriod].date;
    if (Number.isNaN(day.modelCategory)) return [localizer.translate("detail_no_model", { date })];
    const values = {
      date,
      estimate: localizer.formatEstimate(day),
      category: text.categories[day.modelCategory],
      chance: formatPercent(day.chance),
    };
    if (day.edit >= 0) return [localizer.translate("detail_model", values)];
    const worstHour = localizer.hourStarts[day.worstLead];
    return [
      localizer.translate("detail_day", values),
      localizer.translate(day.modelCategory ? "detail_chance" : "detail_chance_worse", values),
      worstHour && localizer.translate("detail_worst_hour", { time: worstHour }),
      day.isPartial && localizer.translate("detail_partial"),
    ];
  }

  /** Return one paragraph for each edited area, category and reason, with the days that it applies to. */
  #createEditNotices(outlook, days) {
    const localizer = this.#localizer;
    const groups = new Map();
    for (const day of days) {
      const { edit, category } = outlook.days[day.index];
      if (Number.isNaN(edit)) continue;
      const values = { ...localizer.forecast.data.edits[edit], category: localizer.text.categories[category] };
      const key = JSON.stringify(values);
      if (!groups.has(key)) groups.set(key, { ...values, dates: [] });
      groups.get(key).dates.push(localizer.text.days[day.index].date);
    }
    const listFormat = new Intl.ListFormat(localizer.language);
    return [...groups.values()].map((group) => {
      const summary = localizer.translate("edit_summary", { ...group, dates: listFormat.format(group.dates) });
      return createElement("p", { class: "notice" }, createElement("b", {}, summary), ` ${group.reason}`);
    });
  }

  /** Display the advice for the open day, or else for the present. */
  #renderAdvice(outlook, days) {
    const localizer = this.#localizer;
    const { text } = localizer;
    // `outlook.current.advice` is for the day of issue. Later, the first remaining day's category applies.
    const { todayIndex } = localizer.forecast.timezone;
    const defaultDay = days[0]?.offset === 0 && days[0].index > todayIndex ? days[0] : undefined;
    const day = days.find(({ index }) => index === this.#openPeriod && index > todayIndex) ?? defaultDay;
    const category = day ? outlook.days[day.index].category : outlook.current.advice;
    getElement("advice").hidden = Number.isNaN(category);
    if (Number.isNaN(category)) return;
    getElement("advice-title").textContent =
      localizer.translate("to_do") + (day ? ` · ${localizer.formatDay(day)}` : "");
    getElement("advice-summary").textContent = text.advice[category];
    for (const button of getElement("topics").children) {
      button.setAttribute("aria-expanded", button.value === this.#openTopic);
    }
    getElement("topic-advice").textContent = this.#openTopic ? text.phrases[`advice_${this.#openTopic}`][category] : "";
  }
}

/** Display the warnings and the forecaster's note that apply to the whole issue. */
export function renderIssueNotices(localizer) {
  const { cautions, note, issued } = localizer.text;
  const staleWarning = localizer.formatStaleWarning();
  if (getElement("stale").textContent !== staleWarning) getElement("stale").textContent = staleWarning; // an ARIA alert
  getElement("issued").textContent = issued;
  setChildren(getElement("cautions"), ...cautions.map((caution) => createParagraph(caution, "notice warning")));
  setChildren(getElement("note"), note && createElement("b", {}, `${localizer.translate("note")} `), note);
}
