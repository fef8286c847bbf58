// Canvas painting for the map and its legend.
//
// A scene has these fields:
//   grid, values, scale   a field on a grid, and the `{breaks, colors, opacities}` that classify it
//   spread                optional: log(95th percentile / median) by cell, hatched where it is large
//   editedCategories      optional: the forecaster's category by cell, NaN where there is no edit
//   loadArrays            returns `{values, spread, editedCategories}` for a tile, at full resolution
//   maxTileCount          the most tiles that a view may load
//   markers               the monitors, as `{location, symbol, fill, textColor, label}`
//   filledZones           optional: zones to fill, as `{location, fill}`
//   showFires, selected   whether to draw fires and plumes, and the location to highlight

import { createElement, setChildren } from "./dom.js";

const FOREGROUND = "#1c2530";
const ACCENT = "#0b57d0";
const LAND_RGB = [250, 249, 245];
const WATER = "#cfe0eecc";
const NO_DATA = "#c9cdd2";
const FONT_FAMILY = 'system-ui, "Segoe UI", Roboto, sans-serif';
const BOUNDARY_STYLES = [
  ["counties", 0.6, "#1c253030"],
  ["shores", 0.6, "#46688a90"],
  ["states", 1.3, "#1c2530a0"],
];
const PLUME_WIDTHS = { light: 1, medium: 1.75, heavy: 2.5 };
const MIN_COUNTY_PIXELS_PER_DEGREE = 20;
const HATCHING_PERIOD = 9; // CSS pixels between stripes
const DOT_RADIUS = 5;
const MIN_PIXELS_PER_DOT = 800; // denser monitors are drawn smaller, so that they do not hide the field
const BADGE_RADIUS = 12;
const SELECTION_RADIUS = 14;
const LABEL_HEIGHT = 14;
const PIXELS_PER_LABEL = 11_000;

/** Return the index in `scale.colors` of `value`, or one past the last for NaN. */
export function classifyValue(scale, value) {
  if (Number.isNaN(value)) return scale.colors.length;
  let classIndex = 0;
  while (value + 1e-6 >= scale.breaks[classIndex]) classIndex++;
  return classIndex;
}

/** Return the RGB bytes of the hex `color` at `opacity` over the land. */
function blendWithLand(color, opacity) {
  return LAND_RGB.map((land, index) => {
    const channel = parseInt(color.slice(1 + 2 * index, 3 + 2 * index), 16);
    return Math.round(land + (channel - land) * opacity);
  });
}

/** Return the RGB bytes that the map uses for each class of `scale`, and last for missing values. */
export const listFieldColors = ({ colors, opacities }) =>
  [...colors, NO_DATA].map((color, index) => blendWithLand(color, opacities[index] ?? 1));

/** Return an opaque color as one element of a Uint32Array over ImageData, in the platform's byte order. */
const packPixel = (rgb) => new Uint32Array(Uint8Array.of(...rgb, 255).buffer)[0];

function drawShape(context, { fill = "transparent", stroke = FOREGROUND, lineWidth = 1 }, trace) {
  Object.assign(context, { fillStyle: fill, strokeStyle: stroke, lineWidth });
  context.beginPath();
  trace();
  context.fill();
  context.stroke();
}

function drawCircle(context, { x, y }, radius, style) {
  drawShape(context, style, () => context.arc(x, y, radius, 0, 2 * Math.PI));
}

function drawSelectionRing(context, pixel, stroke) {
  drawCircle(context, pixel, SELECTION_RADIUS, { stroke: "#fff", lineWidth: 5 });
  drawCircle(context, pixel, SELECTION_RADIUS, { stroke, lineWidth: 2.5 });
}

/** Draw `pathData`, in SVG syntax and relative to the pixel, with a white halo. */
function drawIcon(context, { x, y }, pathData, style) {
  const { fill = "transparent", stroke = FOREGROUND, lineWidth = 1, dash = [] } = style;
  const path = new Path2D(pathData);
  context.save();
  context.translate(x, y);
  Object.assign(context, { strokeStyle: "#fff", lineWidth: lineWidth + 2, lineJoin: "round" }).stroke(path);
  context.setLineDash(dash);
  Object.assign(context, { fillStyle: fill, strokeStyle: stroke, lineWidth }).fill(path);
  context.stroke(path);
  context.restore();
}

/** Functions that draw a symbol at a pixel, by the name that the legend's phrase `key_<name>` has. */
const SYMBOLS = {
  reading: (context, pixel, fill = "#ffff00") => drawCircle(context, pixel, DOT_RADIUS, { fill }),
  nowcast: (...parameters) => SYMBOLS.reading(...parameters),
  no_reading: (context, pixel) => drawCircle(context, pixel, DOT_RADIUS - 1, { fill: "#b9c0c8" }),
  monitor: (context, pixel) => drawCircle(context, pixel, DOT_RADIUS - 1.5, { fill: "#fff" }),
  edit: (context, pixel, fill = "#ff7e00") => drawIcon(context, pixel, "M0-6L6 0L0 6L-6 0Z", { fill }),
  withheld: (context, pixel) => drawIcon(context, pixel, "M-4-4L4 4M-4 4L4-4", { lineWidth: 2.2 }),
  fire: (context, pixel) =>
    drawIcon(context, pixel, "M0-6C1-3 4-2 4 1.5A4 4 0 0 1-4 1.5C-4 0-3-1-2-2.5L-1-1C0-2.5-.5-4 0-6", {
      fill: "#f4511e",
      stroke: "#7a1c00",
      lineWidth: 0.8,
    }),
  plume: (context, pixel) => drawIcon(context, pixel, "M-9 0H9", { lineWidth: 1.75, dash: [5, 3] }),
  missing: (context, pixel) => drawIcon(context, pixel, "M-8-5H8V5H-8Z", { fill: NO_DATA, stroke: NO_DATA }),
  hatching: (context, pixel) => drawIcon(context, pixel, "M-9 5l8-10M-3 5l8-10M3 5l6-7.5", { stroke: "#6b7480" }),
};

/** Paint the field within `bounds`: interpolate it bilinearly at each pixel, then color by class. */
function paintField(context, map, projection, { grid, values, spread, editedCategories }, scale, bounds) {
  const density = Math.min(devicePixelRatio, 2);
  const image = new ImageData(Math.round(projection.width * density), Math.round(projection.height * density));
  const pixels = new Uint32Array(image.data.buffer);
  const fieldColors = listFieldColors(scale);
  const plainPixels = fieldColors.map(packPixel);
  const hatchPixels = fieldColors.map((rgb) => packPixel(rgb.map((channel) => Math.round(0.62 * channel + 30))));
  const minHatchedSpread = Math.log(map.forecast.data.map.hatchedFactor);
  const [west, south, east, north] = bounds;
  const getPosition = (x, y) => projection.toPosition({ x: (x + 0.5) / density, y: (y + 0.5) / density });
  const columns = Float64Array.from({ length: image.width }, (_, x) => {
    const { longitude } = getPosition(x, 0);
    return longitude < west || longitude > east ? -1 : grid.getColumn(longitude);
  });
  const getGridRow = (field, row) => field.subarray(row * grid.columnCount, (row + 1) * grid.columnCount);
  const interpolateRows = (field, row) => {
    const upper = getGridRow(field, Math.ceil(row));
    return getGridRow(field, Math.floor(row)).map((lower, index) => lower + (upper[index] - lower) * (row % 1));
  };
  const interpolate = (line, column) =>
    line[column | 0] + (line[Math.ceil(column)] - line[column | 0]) * (column - (column | 0));
  for (let y = 0; y < image.height; y++) {
    const { latitude } = getPosition(0, y);
    if (latitude < south || latitude > north) continue;
    const row = grid.getRow(latitude);
    const rowValues = interpolateRows(values, row);
    const rowSpread = spread && interpolateRows(spread, row);
    const rowEdits = editedCategories && getGridRow(editedCategories, Math.round(row));
    for (let x = 0; x < image.width; x++) {
      const column = columns[x];
      if (column < 0) continue;
      const editedCategory = rowEdits?.[Math.round(column)];
      if (editedCategory >= 0) {
        pixels[y * image.width + x] = plainPixels[editedCategory];
        continue;
      }
      const isOnStripe = spread && Math.floor((x + y) / density) % HATCHING_PERIOD === 0;
      const isHatched = isOnStripe && interpolate(rowSpread, column) >= minHatchedSpread;
      const classIndex = classifyValue(scale, interpolate(rowValues, column));
      pixels[y * image.width + x] = (isHatched ? hatchPixels : plainPixels)[classIndex];
    }
  }
  const buffer = new OffscreenCanvas(image.width, image.height);
  buffer.getContext("2d").putImageData(image, 0, 0);
  context.drawImage(buffer, 0, 0, projection.width, projection.height);
}

/** Paint water, boundaries, zone outlines and plumes, whose paths are in projected degrees. */
function paintPaths(context, map, projection, { filledZones = [], selected, showFires }) {
  const scale = projection.pixelsPerDegree;
  const origin = projection.toPixel({ latitude: 0, longitude: 0 });
  const fillPath = (path, fillStyle) => Object.assign(context, { fillStyle }).fill(path, "evenodd");
  const strokePath = (path, width, strokeStyle, dash = []) => {
    context.setLineDash(dash.map((length) => length / scale));
    Object.assign(context, { lineWidth: width / scale, strokeStyle, lineJoin: "round" }).stroke(path);
  };
  context.save();
  context.transform(scale, 0, 0, -scale, origin.x, origin.y);
  for (const { location, fill } of filledZones) fillPath(map.getZonePath(location), fill);
  fillPath(map.boundaryPaths.water, WATER);
  for (const [kind, width, color] of BOUNDARY_STYLES) strokePath(map.boundaryPaths[kind], width, color);
  if (!map.forecast.data.map.boundaries.counties.length && scale >= MIN_COUNTY_PIXELS_PER_DEGREE) {
    const [, width, color] = BOUNDARY_STYLES[0]; // a large region's county lines come with its tiles
    const zones = new Set(map.detail?.tiles.flatMap((tile) => tile.zones));
    for (const zone of zones) strokePath(map.getZonePath(zone), width / 2, color); // each edge is drawn twice
  }
  for (const { location } of filledZones) strokePath(map.getZonePath(location), 1, FOREGROUND);
  if (selected?.kind === "zone") strokePath(map.getZonePath(selected), 2.5, ACCENT);
  for (const { density, path } of showFires ? map.plumePaths : []) {
    strokePath(path, PLUME_WIDTHS[density] + 1.5, "#ffffffb0");
    strokePath(path, PLUME_WIDTHS[density], FOREGROUND, [5, 3]);
  }
  context.restore();
}

/**
 * Return the visible markers with their pixel and radius, in painting order.
 * A marker becomes a badge with its label if that covers the center of no other marker and overlaps no other badge.
 */
function layOutMarkers(projection, markers) {
  const visible = markers
    .map((marker) => ({ ...marker, ...projection.toPixel(marker.location), radius: DOT_RADIUS }))
    .filter((marker) => projection.isVisible(marker))
    .sort((first, second) => (second.label ?? -1) - (first.label ?? -1));
  const dotScale = Math.sqrt((projection.width * projection.height) / MIN_PIXELS_PER_DOT / visible.length);
  if (dotScale < 1) return visible.map((marker) => ({ ...marker, radius: DOT_RADIUS * dotScale ** 1.3 })).reverse();
  for (const marker of visible.filter(({ label }) => label !== undefined)) {
    const isClear = (other) =>
      other === marker || Math.hypot(other.x - marker.x, other.y - marker.y) > BADGE_RADIUS + other.radius - 2;
    if (visible.every(isClear)) marker.radius = BADGE_RADIUS;
  }
  return visible.reverse();
}

function paintMarker(context, marker) {
  if (marker.radius < BADGE_RADIUS) {
    const scale = marker.radius / DOT_RADIUS;
    context.save();
    context.transform(scale, 0, 0, scale, marker.x, marker.y);
    SYMBOLS[marker.symbol](context, { x: 0, y: 0 }, marker.fill);
    context.restore();
    return;
  }
  drawCircle(context, marker, BADGE_RADIUS - 0.5, { fill: marker.fill });
  Object.assign(context, {
    font: `700 11px ${FONT_FAMILY}`,
    textAlign: "center",
    textBaseline: "middle",
    fillStyle: marker.textColor,
  });
  context.fillText(marker.label, marker.x, marker.y + 0.5, 2 * BADGE_RADIUS - 4);
}

/** Label the towns that fit beside the markers, in the order of `towns`, and return the labels' boxes. */
function paintLabels(context, projection, towns, markers) {
  const labels = [];
  const maxLabelCount = Math.max((projection.width * projection.height) / PIXELS_PER_LABEL, 8);
  const toBox = ({ x, y, radius }) => ({ left: x - radius, right: x + radius, top: y - radius, bottom: y + radius });
  const markerBoxes = markers.filter(({ radius }) => radius >= DOT_RADIUS).map(toBox);
  const townBoxes = [];
  const isApart = (first, second, gap) =>
    first.left >= second.right + gap ||
    second.left >= first.right + gap ||
    first.top >= second.bottom + gap ||
    second.top >= first.bottom + gap;
  const isFree = (box) =>
    projection.isVisible({ x: box.left - 2, y: box.top }) &&
    projection.isVisible({ x: box.right + 2, y: box.bottom }) &&
    labels.every((label) => isApart(box, label, 9)) &&
    [markerBoxes, townBoxes].every((boxes) => boxes.every((other) => isApart(box, other, 0)));
  Object.assign(context, {
    font: `500 12px ${FONT_FAMILY}`,
    textAlign: "left",
    textBaseline: "middle",
    lineJoin: "round",
    lineWidth: 3,
    fillStyle: FOREGROUND,
    strokeStyle: "#ffffffd0",
  });
  for (const location of towns) {
    if (labels.length >= maxLabelCount) break;
    const { x, y } = projection.toPixel(location);
    if (!projection.isVisible({ x, y })) continue;
    const townBox = toBox({ x, y, radius: 3 });
    if ([...labels, ...townBoxes].some((other) => !isApart(townBox, other, 8))) continue;
    const gaps = markerBoxes.every((box) => isApart(townBox, box, 0)) ? [5] : [DOT_RADIUS + 4, SELECTION_RADIUS + 4];
    const name = location.name.replace(/, [A-Z]{2}$/, ""); // the map shows the state
    const { width } = context.measureText(name);
    const corners = gaps.flatMap((gap) => [
      [x + gap, y - LABEL_HEIGHT / 2],
      [x - gap - width, y - LABEL_HEIGHT / 2],
      [x - width / 2, y - gap - LABEL_HEIGHT],
      [x - width / 2, y + gap],
    ]);
    const label = corners
      .map(([left, top]) => ({ location, left, top, right: left + width, bottom: top + LABEL_HEIGHT }))
      .find(isFree);
    if (!label) continue;
    labels.push(label);
    townBoxes.push(townBox);
    context.fillRect(x - 1.5, y - 1.5, 3, 3);
    context.strokeText(name, label.left, label.top + LABEL_HEIGHT / 2);
    context.fillText(name, label.left, label.top + LABEL_HEIGHT / 2);
  }
  return labels;
}

/** Return the part of the region's bounds that the cells of `grid` cover. */
function getFieldBounds(forecast, { south, west, rowCount, columnCount, latitudeStep, longitudeStep }) {
  const [, , east, north] = forecast.data.bounds;
  return [
    west - longitudeStep / 2,
    south - latitudeStep / 2,
    Math.min(west + (columnCount - 0.5) * longitudeStep, east),
    Math.min(south + (rowCount - 0.5) * latitudeStep, north),
  ];
}

/**
 * Paint `scene` on the canvas of `map`, and return the `{markers, labels}` for hit testing.
 * `needsOverview` is false if `map.detail` covers the view.
 */
export function paintScene(map, scene, needsOverview) {
  const { canvas, forecast, projection } = map;
  canvas.width = Math.round(projection.width * devicePixelRatio);
  canvas.height = Math.round(projection.height * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const { detail } = map;
  if (needsOverview) paintField(context, map, projection, scene, scene.scale, forecast.data.bounds);
  if (detail) paintField(context, map, projection, detail, scene.scale, getFieldBounds(forecast, detail.grid));
  paintPaths(context, map, projection, scene);
  for (const [longitude, latitude] of scene.showFires ? forecast.data.map.fires : []) {
    const pixel = projection.toPixel({ latitude, longitude });
    if (projection.isVisible(pixel)) SYMBOLS.fire(context, pixel);
  }
  const markers = layOutMarkers(projection, scene.markers);
  const selectedTowns = forecast.settlements.includes(scene.selected) ? [scene.selected] : [];
  const selectedPixel = scene.selected && scene.selected.kind !== "zone" && projection.toPixel(scene.selected);
  const obstacles = selectedPixel ? [...markers, { ...selectedPixel, radius: SELECTION_RADIUS + 2 }] : markers;
  const labels = paintLabels(context, projection, selectedTowns.concat(forecast.settlements), obstacles);
  for (const marker of markers) paintMarker(context, marker);
  if (selectedPixel) drawSelectionRing(context, selectedPixel, ACCENT);
  if (map.cursor) drawSelectionRing(context, map.cursor, FOREGROUND);
  return { markers, labels };
}

/** Fill `list` with the classes of `scale`, in the colors that the map uses. */
export function renderColorLegend(list, scale) {
  const fieldColors = listFieldColors(scale);
  const createItem = (range, index) => {
    const item = createElement("li", {}, createElement("b", {}, range), scale.names[index]);
    if (!range.includes(" ")) item.firstChild.style.whiteSpace = "nowrap"; // a line could break after the dash
    item.style.borderColor = `rgb(${fieldColors[index]})`;
    return item;
  };
  setChildren(list, ...scale.ranges.map(createItem));
}

/** Fill `list` with the symbols that `scenes` use. */
export function renderSymbolLegend(list, scenes, localizer) {
  const { fires, plumes, hatchedFactor } = localizer.forecast.data.map;
  const listSymbols = ({ markers, values, spread, showFires }) => [
    ...markers.map(({ symbol }) => symbol),
    spread?.some((value) => value >= Math.log(hatchedFactor)) && "hatching",
    values.some(Number.isNaN) && "missing",
    showFires && fires.length && "fire",
    showFires && plumes.length && "plume",
  ];
  const used = new Set(scenes.flatMap(listSymbols));
  const createItem = (name) => {
    const swatch = createElement("canvas", { width: 40, height: 32 });
    const context = swatch.getContext("2d");
    context.scale(2, 2);
    SYMBOLS[name](context, { x: 10, y: 8 });
    return createElement("li", {}, swatch, localizer.translate(`key_${name}`, { factor: hatchedFactor }));
  };
  setChildren(
    list,
    ...Object.keys(SYMBOLS)
      .filter((name) => used.has(name))
      .map(createItem),
  );
}
