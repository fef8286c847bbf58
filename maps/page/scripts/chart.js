// The hourly chart of one location: recent readings, the calibrated median and intervals, and each raw model.

import { createElement, createSvgElement, setChildren } from "./dom.js";
import { clamp } from "./forecast.js";
import { formatConcentration } from "./localization.js";

const MARGIN = { left: 38, right: 6, top: 22, bottom: 20 };
const MIN_WIDTH_PIXELS = 100;
const MIN_AXIS_MAXIMUM = 4; // log scale, about 54 µg/m³
const AXIS_TICKS = [0, 3, 10, 30, 100, 300, 1000, 3000, 10000];
const RAW_STYLE_COUNT = 4;

export class HourlyChart {
  #content;

  /** `figure` holds an SVG and a list for the key. `onSelectLead` receives the lead that the reader clicks. */
  constructor(figure, forecast, onSelectLead) {
    this.forecast = forecast;
    this.svg = figure.querySelector("svg");
    this.key = figure.querySelector("ul");
    new ResizeObserver(() => this.#draw()).observe(this.svg);
    this.svg.addEventListener("click", ({ clientX }) => {
      const offset = clientX - this.svg.getBoundingClientRect().left - MARGIN.left;
      onSelectLead(clamp(Math.floor(offset / this.#hourWidth) - this.#pastHourCount, 0, forecast.leadCount - 1));
    });
  }

  /** The hours drawn before lead 0: none without a monitor's readings. */
  get #pastHourCount() {
    return this.#content?.monitor ? this.forecast.data.map.pastHourCount : 0;
  }

  get #hourWidth() {
    return (this.svg.clientWidth - MARGIN.left - MARGIN.right) / (this.#pastHourCount + this.forecast.leadCount);
  }

  /** Display `location` with the readings of the nearest monitor, and a cursor at `lead` unless it is undefined. */
  async render(localizer, location, lead) {
    const reporting = this.forecast.monitors.filter(({ readings }) => readings.some(Number.isFinite));
    const monitor = reporting.includes(location)
      ? location
      : this.forecast.findNearest(location, reporting, this.forecast.data.map.nearbyRadiusKm);
    const previous = this.#content;
    const content = { localizer, location, monitor, lead };
    this.#content = content;
    if (location !== previous?.location) setChildren(this.svg);
    content.series = await this.forecast.loadSeries(location).catch(this.forecast.onLoadError);
    if (content !== this.#content || !content.series) return; // superseded by a later call, or not loaded
    const createKey = (className, label) => createElement("li", {}, createElement("i", { class: className }), label);
    setChildren(
      this.key,
      createKey("median", localizer.text.layers.calibrated),
      content.series.lower && createKey("inner", localizer.translate("inner_range")),
      createKey("outer", localizer.translate("outer_range")),
      ...this.forecast.data.map.rawLayers.map((layer, index) =>
        createKey(`raw raw-${index % RAW_STYLE_COUNT}`, localizer.text.layers[layer]),
      ),
      monitor &&
        createKey(
          "reading",
          localizer.translate("measured_at", { monitor: localizer.formatMonitor(monitor, location) }),
        ),
    );
    this.#draw();
  }

  #draw() {
    const { svg } = this;
    const pastHourCount = this.#pastHourCount;
    if (!this.#content?.series || svg.clientWidth < MIN_WIDTH_PIXELS) return;
    const { localizer, series, monitor, lead } = this.#content;
    const readings = [...(monitor?.readings ?? [])];
    const rawSeries = this.forecast.data.map.rawLayers.map((layer) => series[layer]);
    const low = series.median.map((median, index) => median - series.below[index]);
    const high = series.median.map((median, index) => median + series.above[index]);
    const plottedValues = [high, readings, ...rawSeries].flatMap((values) => [...values]).filter(Number.isFinite);
    const axisMaximum = 0.2 + Math.max(MIN_AXIS_MAXIMUM, ...plottedValues);
    const { left, top } = MARGIN;
    const right = svg.clientWidth - MARGIN.right;
    const bottom = svg.clientHeight - MARGIN.bottom;
    const hourWidth = this.#hourWidth;
    const toX = (lead) => left + (pastHourCount + lead + 0.5) * hourWidth;
    const toY = (value) => bottom - (clamp(value, 0, axisMaximum) / axisMaximum) * (bottom - top);

    const shapes = [];
    const addShape = (...parts) => shapes.push(createSvgElement(...parts));
    const addRule = (className, lead) =>
      addShape("line", { class: className, x1: toX(lead), x2: toX(lead), y1: top, y2: bottom });
    const listPoints = (values) =>
      Array.from(values, (value, lead) => Number.isFinite(value) && `${toX(lead)},${toY(value)}`);
    const addBand = (className, lower, upper) =>
      addShape("polygon", {
        class: className,
        points: [...listPoints(upper), ...listPoints(lower).reverse()].filter(Boolean).join(" "),
      });
    const addLine = (className, values) => {
      const points = listPoints(values);
      const getCommand = (index) => (points[index - 1] ? "L" : "M"); // a gap starts a new subpath
      const commands = points.map((point, index) => (point ? getCommand(index) + point : ""));
      addShape("path", { class: className, d: commands.join("") });
    };

    const { breaks, colors } = localizer.text.scales.calibrated;
    for (const [category, fill] of colors.entries()) {
      const y = toY(breaks[category] ?? axisMaximum);
      const height = toY(breaks[category - 1] ?? 0) - y;
      addShape("rect", { x: left, width: right - left, y, height, fill, opacity: 0.1 });
      addShape("rect", { x: left - 5, width: 5, y, height, fill });
    }
    addShape("text", { x: 0, y: 12 }, "PM2.5, µg/m³");
    for (const tick of AXIS_TICKS.filter((value) => Math.log1p(value) < axisMaximum)) {
      addShape(
        "text",
        { x: left - 8, y: toY(Math.log1p(tick)) + 4, "text-anchor": "end" },
        tick < 1000 ? `${tick}` : `${tick / 1000}k`,
      );
    }
    for (const [firstLead, label] of localizer.dayTicks.filter(([firstLead]) => firstLead >= -pastHourCount)) {
      addRule("rule", firstLead - 0.5);
      if (toX(firstLead) + 42 < right) addShape("text", { x: toX(firstLead), y: bottom + 15 }, label);
    }
    addRule("issued", 0.5);
    if (monitor) {
      addShape("text", { x: toX(0.5), y: top - 5, "text-anchor": "middle" }, localizer.translate("chart_issued"));
    }
    addBand("outer", low, high);
    if (series.lower) addBand("inner", series.lower, series.upper);
    for (const [index, values] of rawSeries.entries()) addLine(`raw raw-${index % RAW_STYLE_COUNT}`, values);
    addLine("median", series.median);
    for (const [index, reading] of readings.entries()) {
      if (Number.isNaN(reading)) continue;
      const tooltip = createSvgElement("title", {}, `${formatConcentration(reading)} µg/m³`);
      addShape("circle", { cx: toX(index - pastHourCount), cy: toY(reading), r: 2 }, tooltip);
    }
    if (lead !== undefined) addRule("cursor", lead);
    setChildren(svg, ...shapes);
  }
}
