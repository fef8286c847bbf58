// The map's layers: the scene and the readout for a period and a layer.
//
// A period is `{type: "now"}`, `{type: "day", index}` or `{type: "hour", lead}`. The official outlook is the only layer
// of the first two. An hour has the layers "calibrated", "probability", "uncertainty", and one for each raw model.

import { createElement, preserveFocus, setChildren } from "./dom.js";
import { formatConcentration, formatPercent } from "./localization.js";
import { classifyValue } from "./painting.js";

// The most tiles that a view loads. A wider view displays the overview.
const MAX_OUTLOOK_TILE_COUNT = 30;
const MAX_HOURLY_TILE_COUNT = 12;
const LAYER_FIELDS = { calibrated: "median", probability: "chance", uncertainty: "above" };

/** Return the name of the hourly field that `layer` draws. A raw model's layer and field have the same name. */
const getFieldName = (layer) => LAYER_FIELDS[layer] ?? layer;

export const isSamePeriod = (first, second) => first.type === second.type && first.index === second.index;

/** Return the marker of each monitor: its NowCast AQI, its reading at lead 0, or only its position. */
export function listMarkers({ forecast, text }, period, layer) {
  const { categoryColors, map } = forecast.data;
  const showsReadings = period.type === "hour" && period.lead === 0 && !["probability", "uncertainty"].includes(layer);
  return forecast.monitors.map((location) => {
    if (period.type !== "now" && !showsReadings) return { location, symbol: "monitor" };
    if (location.isWithheld) return { location, symbol: "withheld" };
    const { aqi, category, isMeasured } = forecast.getOutlook(location).current;
    const reading = location.readings[map.pastHourCount];
    if (showsReadings ? Number.isNaN(reading) : !isMeasured) return { location, symbol: "no_reading" };
    if (!showsReadings) return { location, symbol: "nowcast", label: aqi, ...categoryColors[category] };
    return { location, symbol: "reading", ...categoryColors[classifyValue(text.scales.calibrated, reading)] };
  });
}

/** Return the overview's field, and what the map needs to load its tiles. `loadArrays(tile)` gives a tile's field. */
export async function loadField(forecast, loadArrays, { isHourly }) {
  const { overview } = forecast;
  const isTiled = overview !== forecast.tiles[0];
  const tileLimit = isHourly ? MAX_HOURLY_TILE_COUNT : MAX_OUTLOOK_TILE_COUNT;
  const maxTileCount = isTiled ? tileLimit : 0;
  const arrays = await loadArrays(overview).catch(forecast.onLoadError);
  const values = arrays?.values ?? new Float32Array(overview.grid.size).fill(NaN);
  return { grid: overview.grid, ...arrays, values, loadArrays, maxTileCount };
}

/** Return the scene of `layer` in `period`. */
export async function loadScene(localizer, period, layer) {
  const { forecast, text } = localizer;
  const isHourly = period.type === "hour";
  const loadHourlyArrays = async (tile) => {
    const fields = await forecast.loadHour(tile, period.lead);
    return { values: fields[getFieldName(layer)], spread: layer === "calibrated" ? fields.above : undefined };
  };
  const loadOutlookArrays = async (tile) => {
    const { outlooks } = await forecast.loadTile(tile);
    const { median, edit, category } = period.type === "day" ? outlooks.days[period.index] : outlooks.current;
    const editedCategories = edit?.map((editIndex, cellIndex) => (editIndex >= 0 ? category[cellIndex] : NaN));
    return { values: median, editedCategories };
  };
  return {
    ...(await loadField(forecast, isHourly ? loadHourlyArrays : loadOutlookArrays, { isHourly })),
    scale: text.scales[isHourly ? layer : period.type],
    markers: listMarkers(localizer, period, layer),
  };
}

/** Return the value of `layer` at `location` in `period`, in words. */
export function formatLayerValue(localizer, location, period, layer) {
  const { forecast, text } = localizer;
  if (period.type !== "hour") {
    const outlook = forecast.getOutlook(location);
    const { aqi, category, edit, unconfirmed } = period.type === "day" ? outlook.days[period.index] : outlook.current;
    if (unconfirmed >= 0) return localizer.translate("unconfirmed");
    if (Number.isNaN(category)) return localizer.translate("no_forecast");
    return localizer.translate(edit >= 0 ? "value_edited" : "value_aqi", { aqi, category: text.categories[category] });
  }
  const fields = forecast.getHour(location, period.lead);
  const value = fields?.[getFieldName(layer)] ?? NaN;
  if (Number.isNaN(value)) return localizer.translate("value_missing");
  if (layer === "calibrated") return localizer.formatEstimate(fields);
  return localizer.translate(`value_${layer in LAYER_FIELDS ? layer : "raw"}`, {
    value: formatConcentration(value),
    chance: formatPercent(value),
    level: forecast.data.map.warningLevel,
    factor: Math.exp(value).toFixed(1),
  });
}

/** Fill `container` with one button for now, each day, and the hours. The last selects `lead`. */
export function renderPeriodButtons(container, localizer, { period, lead }, onSelect) {
  const choices = [
    [{ type: "now" }, localizer.formatCurrentPeriod()],
    ...localizer.forecast.listDays().map((day) => [{ type: "day", index: day.index }, localizer.formatDay(day)]),
    [{ type: "hour", lead }, localizer.translate("hourly")],
  ];
  const createButton = ([choice, label]) =>
    createElement(
      "button",
      {
        id: `period-${choice.index ?? choice.type}`,
        "aria-pressed": isSamePeriod(choice, period),
        onclick: () => onSelect(choice),
      },
      label,
    );
  preserveFocus(() => setChildren(container, ...choices.map(createButton)));
}
