// The calibrated map beside each raw model's, with one shared view, and the selected area's chart.

import { HourlyChart } from "../page/chart.js";
import { createElement, getElement, setChildren } from "../page/dom.js";
import { toConcentration } from "../page/forecast.js";
import { formatLayerValue, listMarkers, loadField, loadScene, renderPeriodButtons } from "../page/layers.js";
import { Localizer, formatConcentration, selectLanguage } from "../page/localization.js";
import { MapView } from "../page/map.js";
import { listFieldColors, renderColorLegend, renderSymbolLegend } from "../page/painting.js";

export class MapComparison {
  #period = { type: "now" };
  #selected;
  #hovered;
  #renderRequest;

  /**
   * `listEdits(date)` returns the `{key, category}` of the areas that are edited on an ISO date, including edits made
   * after the issue. `onSelect(key)` receives the area that the forecaster clicks.
   */
  constructor(forecast, { listEdits, onSelect }) {
    Object.assign(this, { forecast, listEdits });
    this.localizer = new Localizer(forecast, selectLanguage(forecast.data.languages, "en"));
    this.chart = new HourlyChart(getElement("chart"), forecast, (lead) => this.#selectPeriod({ type: "hour", lead }));
    this.panels = ["calibrated", ...forecast.data.map.rawLayers].map((layer) => this.#createPanel(layer, onSelect));
    getElement("map-panels").prepend(...this.panels.map(({ element }) => element));
    this.panels.at(-1).element.querySelector(".map-frame").append(getElement("zoom"));
    getElement("lead").max = forecast.leadCount - 1;
    getElement("lead").addEventListener("input", ({ target }) =>
      this.#selectPeriod({ type: "hour", lead: target.valueAsNumber }),
    );
    for (const button of getElement("zoom").children) {
      button.addEventListener("click", () => this.panels[0].map.applyZoomAction(button.value));
    }
  }

  #createPanel(layer, onSelect) {
    const title = this.localizer.text.layers[layer];
    const label = `${title}. ${this.localizer.translate("map_keys")}`;
    const canvas = createElement("canvas", { tabindex: 0, role: "application", "aria-label": label });
    const readout = createElement("p", { class: "callout" });
    const legend = createElement("ul", { class: "legend" });
    const frame = createElement("div", { class: "map-frame" }, canvas, readout);
    const element = createElement(
      "figure",
      {},
      createElement("figcaption", {}, `${layer === "calibrated" ? "Calibrated" : title}, µg/m³`),
      frame,
      legend,
    );
    const map = new MapView(canvas, this.forecast, {
      zoomOnWheel: true,
      onHover: (location) => {
        this.#hovered = location;
        this.#renderReadouts();
      },
      onSelect: async (location, position) => {
        const area = ["town", "point"].includes(location.kind) ? await map.findZoneAt(position) : location;
        if (area) onSelect(area.key);
      },
      onViewChange: (view) => this.panels.forEach((panel) => panel.map.setView(view)),
    });
    return { layer, element, map, readout, legend };
  }

  async selectArea(key) {
    this.#selected = this.forecast.findLocation(key);
    if (this.#selected) {
      this.forecast.selectTimezone(this.#selected);
      this.panels[0].map.revealLocation(this.#selected);
    }
    await this.render();
  }

  #selectPeriod(period) {
    this.#period = period;
    this.render();
  }

  async render() {
    const { forecast, localizer } = this;
    const period = this.#period;
    const request = {};
    this.#renderRequest = request;
    const loadPanel = ({ layer }) => (layer === "calibrated" ? this.#loadCalibratedScene() : this.#loadRawScene(layer));
    const [scenes] = await Promise.all([
      Promise.all(this.panels.map(loadPanel)),
      this.#selected && forecast.loadLocation(this.#selected),
    ]);
    if (request !== this.#renderRequest) return; // superseded by a later call
    if (period.type === "hour") getElement("lead").value = period.lead;
    const lead = getElement("lead").valueAsNumber;
    renderPeriodButtons(getElement("periods"), localizer, { period, lead }, (choice) => this.#selectPeriod(choice));
    const dayLabel = period.type === "day" && `${localizer.text.days[period.index].date}: daily mean`;
    getElement("period-label").textContent = dayLabel || localizer.hourRanges[period.lead ?? 0];
    getElement("lead").setAttribute("aria-valuetext", localizer.hourRanges[lead]);
    for (const [index, panel] of this.panels.entries()) {
      const scene = scenes[index];
      panel.scene = { ...scene, scale: localizer.text.scales[panel.layer], showFires: true, selected: this.#selected };
      panel.map.setScene(panel.scene);
      const lowerBounds = [0, ...panel.scene.scale.breaks].map(
        (value) => `${Number(toConcentration(value).toFixed(1))}`,
      );
      renderColorLegend(panel.legend, { ...panel.scene.scale, ranges: lowerBounds, names: [] });
    }
    renderSymbolLegend(
      getElement("symbols"),
      this.panels.map(({ scene }) => scene),
      localizer,
    );
    this.#renderReadouts();
    getElement("chart").hidden = !this.#selected;
    if (this.#selected) await this.chart.render(localizer, this.#selected, period.lead);
  }

  /** Return the model's field. On a day, the current edits replace those that the issue was made with. */
  async #loadCalibratedScene() {
    const { forecast, localizer } = this;
    const period = this.#period;
    const official = await loadScene(localizer, period, "calibrated");
    const loadArrays = async (tile) => ({ ...(await official.loadArrays(tile)), editedCategories: undefined });
    const scene = { ...official, loadArrays, editedCategories: undefined, filledZones: [] };
    if (period.type !== "day") return scene;
    const fieldColors = listFieldColors(localizer.text.scales.calibrated);
    for (const { key, category } of this.listEdits(forecast.data.dates[period.index])) {
      const location = forecast.findLocation(key);
      await forecast.loadLocation(location);
      if (location.kind === "zone") scene.filledZones.push({ location, fill: `rgb(${fieldColors[category]})` });
      else scene.markers.push({ location, symbol: "edit", ...forecast.data.categoryColors[category] });
    }
    return scene;
  }

  /** Return a raw model's hour, or on a day its mean over that day's forecast hours. */
  async #loadRawScene(layer) {
    const { forecast, localizer } = this;
    const period = this.#period;
    const loadValues = async (tile, lead) => (await forecast.loadHour(tile, lead))[layer];
    const loadArrays = async (tile) => {
      if (period.type !== "day") return { values: await loadValues(tile, period.lead ?? 0) };
      const [start, stop] = forecast.timezone.days[period.index].leads;
      const leads = Array.from({ length: stop - start }, (_, hour) => start + hour);
      const fields = await Promise.all(leads.map((lead) => loadValues(tile, lead)));
      const values = Float32Array.from({ length: tile.grid.size }, (_, cellIndex) => {
        const covered = fields.map((field) => field[cellIndex]).filter(Number.isFinite);
        return Math.log1p(covered.reduce((total, value) => total + toConcentration(value), 0) / covered.length);
      });
      return { values };
    };
    const field = await loadField(forecast, loadArrays, { isHourly: true });
    return { ...field, markers: listMarkers(localizer, period, layer) };
  }

  /** Display every panel's value at the hovered location, if any. */
  #renderReadouts() {
    const location = this.#hovered;
    for (const { scene, map, readout, layer } of this.panels) {
      if (!location || !scene) {
        setChildren(readout);
        continue;
      }
      const { grid, values } = map.detail ?? scene;
      const value = values[grid.getCellIndex(location)];
      const isMeasured = layer === "calibrated" && location.kind === "monitor" && this.#period.type === "now";
      const concentration = Number.isNaN(value) ? "no value" : `${formatConcentration(value)} µg/m³`;
      const description = isMeasured ? formatLayerValue(this.localizer, location, this.#period, layer) : concentration;
      readout.textContent = `${this.localizer.formatName(location)}: ${description}`;
    }
  }
}
