// Read-only access to the data that payload.py embeds in a page, or writes beside it as tiles.
//
// Every AQI, category, edit and sentence is computed in Python; this module only decodes and indexes them.
// Concentrations stay on the log scale, log(1 + PM2.5 in µg/m³), until they are formatted.

const MISSING_CODE = -32768;
const KM_PER_DEGREE = 111.2;
const MAX_DECODED_HOUR_COUNT = 128; // of any tiles, at about 0.4 MB each

export const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);

/** Convert a log-scale value to µg/m³. */
export const toConcentration = (logValue) => Math.expm1(Math.max(logValue, 0));

/** Return the equirectangular distance between two `{latitude, longitude}` positions, in km. */
export function computeDistanceKm(first, second) {
  const meanLatitude = ((first.latitude + second.latitude) * Math.PI) / 360;
  const eastward = (first.longitude - second.longitude) * Math.cos(meanLatitude);
  return KM_PER_DEGREE * Math.hypot(first.latitude - second.latitude, eastward);
}

/** Return the first item with the lowest `getCost(item)`, or undefined if every cost exceeds `maxCost`. */
export function findMinimum(items, getCost, maxCost = Infinity) {
  let bestItem;
  let bestCost = Infinity;
  for (const item of items) {
    const cost = getCost(item);
    if (cost < bestCost && cost <= maxCost) {
      bestItem = item;
      bestCost = cost;
    }
  }
  return bestItem;
}

const mapValues = (object, transform) =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [name, transform(value)]));

/** Return a Response with the bytes of deflated `base64`. */
function inflate(base64) {
  const binary = atob(base64);
  const compressed = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) compressed[index] = binary.charCodeAt(index);
  return new Response(new Response(compressed).body.pipeThrough(new DecompressionStream("deflate")));
}

/** Decode the output of `encode_json` in payload.py. */
const decodeJson = (base64) => inflate(base64).json();

const sliceRow = (values, index, length) => values.subarray(index * length, (index + 1) * length);

/** Return the promise at `key` in the Map `promises`, created by `load` if it is absent. A failure is not cached. */
function loadOnce(promises, key, load) {
  if (!promises.has(key)) {
    promises.set(key, load());
    promises.get(key).catch(() => promises.delete(key));
  }
  return promises.get(key);
}

/** Return the `payload` that the script at `url` assigns to its element. Unlike `fetch`, this works from file://. */
function loadScriptPayload(url) {
  const script = Object.assign(document.createElement("script"), { src: url });
  return new Promise((resolve, reject) => {
    script.onload = script.onerror = () => {
      script.remove();
      if (script.payload) resolve(script.payload);
      else reject(new Error(`${url} could not be loaded`));
    };
    document.head.append(script);
  });
}

/** Decode the output of `encode_arrays` in payload.py into `{name: Float32Array}`, with NaN for missing values. */
async function decodeArrays({ layout, base64 }) {
  const bytes = new Uint8Array(await inflate(base64).arrayBuffer());
  const planeLength = bytes.length / 2;
  const arrays = {};
  let offset = 0;
  let code = 0;
  for (const [name, length, stepsPerUnit] of layout) {
    const values = new Float32Array(length);
    for (let index = 0; index < length; index++, offset++) {
      const zigzag = bytes[offset] + 256 * bytes[planeLength + offset];
      const difference = (zigzag >> 1) ^ -(zigzag & 1);
      code = ((code + difference) << 16) >> 16; // wraps to a signed 16-bit integer
      values[index] = code === MISSING_CODE ? NaN : code / stepsPerUnit;
    }
    arrays[name] = values;
  }
  return arrays;
}

/** A regular latitude-longitude grid, indexed row by row from the south-west cell. */
class Grid {
  constructor({ south, west, rowCount, columnCount, latitudeStep, longitudeStep }) {
    Object.assign(this, { south, west, rowCount, columnCount, latitudeStep, longitudeStep });
    this.size = rowCount * columnCount;
  }

  /** Return the grid of at most `rowCount` by `columnCount` cells that starts at `firstRow` and `firstColumn`. */
  crop(firstRow, firstColumn, rowCount, columnCount) {
    return new Grid({
      ...this,
      south: this.south + firstRow * this.latitudeStep,
      west: this.west + firstColumn * this.longitudeStep,
      rowCount: Math.min(rowCount, this.rowCount - firstRow),
      columnCount: Math.min(columnCount, this.columnCount - firstColumn),
    });
  }

  /** Return the fractional row of `latitude`. */
  getRow(latitude) {
    return clamp((latitude - this.south) / this.latitudeStep, 0, this.rowCount - 1);
  }

  /** Return the fractional column of `longitude`. */
  getColumn(longitude) {
    return clamp((longitude - this.west) / this.longitudeStep, 0, this.columnCount - 1);
  }

  getCellIndex({ latitude, longitude }) {
    return Math.round(this.getRow(latitude)) * this.columnCount + Math.round(this.getColumn(longitude));
  }

  getCellCenter({ latitude, longitude }) {
    return {
      latitude: this.south + Math.round(this.getRow(latitude)) * this.latitudeStep,
      longitude: this.west + Math.round(this.getColumn(longitude)) * this.longitudeStep,
    };
  }
}

/** The official outlook of many locations or cells, stored by column. */
class OutlookTable {
  static async decode({ current, days, trends }) {
    const table = new OutlookTable();
    [table.trends, table.current, ...table.days] = await Promise.all([
      decodeJson(trends),
      ...[current, ...days].map(decodeArrays),
    ]);
    return table;
  }

  /** Return `{current, days, trend}`, where `trend` holds the sentences by language. */
  getRow(index) {
    const selectRow = (columns) => mapValues(columns, (values) => values[index]);
    const current = selectRow(this.current);
    const trend = mapValues(this.trends, (sentences) => sentences[current.trend]);
    return { current, days: this.days.map(selectRow), trend };
  }
}

/**
 * One issue's data. A location is `{key, kind, id, name, latitude, longitude}`, where `kind` is "place", "monitor" or
 * "zone" for the areas in the outlook tables, "town" for the rest of the gazetteer, and "point" for a grid cell.
 *
 * The grid is divided into `tiles`, each `{name, grid, firstRow, firstColumn}`. The `overview` is a tile that covers
 * the region at a lower resolution, or else the only tile. A `get` method falls back on it until a tile is loaded.
 */
export class Forecast {
  /** The index of the time zone whose days and hours are displayed. */
  timezoneIndex = 0;
  locations = [];
  /** Receives the error when a file cannot be loaded. */
  onLoadError = console.error;
  #requests = new Map();
  #hourRequests = new Map(); // by tile and lead, least recently used first
  #decodedHours = new WeakMap(); // by request

  /** Decode what the first screen needs. `baseUrl` leads from the document to the issue's directory. */
  static async load(data, baseUrl = "") {
    const forecast = Object.assign(new Forecast(), { data, baseUrl });
    const [areas, outlooks] = await Promise.all([
      decodeJson(data.locations),
      OutlookTable.decode(data.locationOutlooks),
    ]);
    forecast.#addLocations(areas, outlooks);
    forecast.monitors = forecast.selectLocations("monitor");
    await Promise.all([data.parts.towns && forecast.loadTowns(), data.map && forecast.#loadMap(data.map)]);
    return forecast;
  }

  #addLocations(locations, outlooks) {
    for (const [row, location] of locations.entries()) {
      location.key = `${location.kind === "town" ? "place" : location.kind}:${location.id}`;
      location.fullName ??= location.name;
      location.index = this.locations.length;
      // Not enumerable, so that a location stays a plain record.
      this.locations.push(Object.defineProperty(location, "outlook", { get: () => outlooks.getRow(row) }));
    }
    this.settlements = this.selectLocations("place", "town");
  }

  async #loadMap({ grid, overviewGrid, tileSize, leadCount, readings, pastHourCount }) {
    Object.assign(this, { grid: new Grid(grid), leadCount, tiles: [] });
    for (let firstRow = 0; firstRow < grid.rowCount; firstRow += tileSize) {
      for (let firstColumn = 0; firstColumn < grid.columnCount; firstColumn += tileSize) {
        const tileGrid = this.grid.crop(firstRow, firstColumn, tileSize, tileSize);
        this.tiles.push({ name: `${this.tiles.length}`, grid: tileGrid, firstRow, firstColumn });
      }
    }
    this.overview = overviewGrid ? { name: "overview", grid: new Grid(overviewGrid) } : this.tiles[0];
    const [{ observed }] = await Promise.all([decodeArrays(readings), this.loadTile(this.overview)]);
    for (const [index, monitor] of this.monitors.entries()) {
      monitor.readings = sliceRow(observed, index, pastHourCount + 1);
    }
  }

  async #loadPart(name) {
    const url = `${this.baseUrl}tiles/${name}.js?${this.data.madeAt}`; // the query bypasses a stale cache
    return this.data.parts[name] ?? loadOnce(this.#requests, url, () => loadScriptPayload(url));
  }

  /** Add the gazetteer's towns to `locations`. A failure goes to `onLoadError`. */
  loadTowns() {
    const load = async () => {
      const part = await this.#loadPart("towns");
      const [columns, outlooks] = await Promise.all([decodeJson(part.columns), OutlookTable.decode(part.outlooks)]);
      const names = Object.keys(columns);
      const createTown = (_, row) => {
        const town = { kind: "town" };
        for (const name of names) town[name] = columns[name][row];
        return town;
      };
      this.#addLocations(columns.id.map(createTown), outlooks);
    };
    return loadOnce(this.#requests, "towns", load).catch((error) => this.onLoadError(error));
  }

  /** Set the tile's `outlooks` and `zones`, and the `series` of its areas and the `outline` of its zones. */
  loadTile(tile) {
    return loadOnce(this.#requests, tile, async () => {
      const { outlooks, series, areaIndices = [], zoneOutlines = [] } = await this.#loadPart(tile.name);
      const [table, fields] = await Promise.all([OutlookTable.decode(outlooks), series && decodeArrays(series)]);
      for (const [row, index] of areaIndices.entries()) {
        this.locations[index].series = mapValues(fields, (values) => sliceRow(values, row, this.leadCount));
      }
      const zones = zoneOutlines.map(([index, outline]) => Object.assign(this.locations[index], { outline }));
      return Object.assign(tile, { outlooks: table, zones });
    });
  }

  /** Return the hourly fields of `tile` at `lead`, as `{name: Float32Array}`. */
  loadHour(tile, lead) {
    const { hoursPerPart } = this.data.map;
    const key = `${tile.name} ${lead}`;
    const request = loadOnce(this.#hourRequests, key, async () => {
      const hours = await this.#loadPart(`${tile.name}-hours-${Math.floor(lead / hoursPerPart)}`);
      const fields = await decodeArrays(hours[lead % hoursPerPart]);
      this.#decodedHours.set(request, fields);
      return fields;
    });
    this.#hourRequests.delete(key);
    this.#hourRequests.set(key, request);
    if (this.#hourRequests.size > MAX_DECODED_HOUR_COUNT) {
      this.#hourRequests.delete(this.#hourRequests.keys().next().value);
    }
    return request;
  }

  /** Load the tile of `location`, with the hour `lead` if it is given. A failure goes to `onLoadError`. */
  async loadLocation(location, lead) {
    const tile = this.findTile(location);
    const needsHour = lead !== undefined && location.tileIndex === undefined;
    await Promise.all([this.loadTile(tile), needsHour && this.loadHour(tile, lead)]).catch(this.onLoadError);
  }

  findTile(location) {
    const { tileSize } = this.data.map;
    const row = Math.floor(Math.round(this.grid.getRow(location.latitude)) / tileSize);
    const column = Math.floor(Math.round(this.grid.getColumn(location.longitude)) / tileSize);
    return this.tiles[location.tileIndex ?? row * Math.ceil(this.grid.columnCount / tileSize) + column];
  }

  /** Return the tiles that overlap `[west, south, east, north]`, in row-major order. */
  listTiles([west, south, east, north]) {
    const first = this.findTile({ latitude: south, longitude: west });
    const last = this.findTile({ latitude: north, longitude: east });
    const isBetween = (tile, name) => first[name] <= tile[name] && tile[name] <= last[name];
    return this.tiles.filter((tile) => isBetween(tile, "firstRow") && isBetween(tile, "firstColumn"));
  }

  /** Return `{grid, ...arrays}` for a result of `listTiles`, by joining the arrays that `loadArrays(tile)` gives. */
  async loadMosaic(tiles, loadArrays) {
    const [tileArrays] = await Promise.all([
      Promise.all(tiles.map((tile) => loadArrays(tile))),
      ...tiles.map((tile) => this.loadTile(tile)),
    ]);
    const { firstRow, firstColumn } = tiles[0];
    const last = tiles.at(-1);
    const rowCount = last.firstRow + last.grid.rowCount - firstRow;
    const columnCount = last.firstColumn + last.grid.columnCount - firstColumn;
    const grid = this.grid.crop(firstRow, firstColumn, rowCount, columnCount);
    const mosaic = mapValues(tileArrays[0], (values) => values && new Float32Array(grid.size));
    for (const [index, tile] of tiles.entries()) {
      const start = (tile.firstRow - firstRow) * grid.columnCount + tile.firstColumn - firstColumn;
      for (const [name, values] of Object.entries(tileArrays[index])) {
        for (let row = 0; values && row < tile.grid.rowCount; row++) {
          mosaic[name].set(sliceRow(values, row, tile.grid.columnCount), start + row * grid.columnCount);
        }
      }
    }
    return { grid, ...mosaic };
  }

  selectLocations(...kinds) {
    return this.locations.filter(({ kind }) => kinds.includes(kind));
  }

  /** Return the location with `key`, such as "zone:53047" or "point:47.28,-120.24", or undefined. */
  findLocation(key) {
    if (!key?.startsWith("point:")) return this.locations.find((location) => location.key === key);
    const [latitude, longitude] = key.slice("point:".length).split(",").map(Number);
    return this.createPoint({ latitude, longitude });
  }

  /** Return the nearest of `candidates` within `maxDistanceKm` of `location`. A zone has none. */
  findNearest(location, candidates, maxDistanceKm) {
    if (location.kind === "zone") return undefined;
    return findMinimum(candidates, (candidate) => computeDistanceKm(candidate, location), maxDistanceKm);
  }

  /** Return the monitor that represents `location`, or undefined. */
  findMonitor(location) {
    if (location.monitorIndex !== undefined) return this.locations[location.monitorIndex];
    return this.findNearest(location, this.monitors, this.data.monitorRadiusKm);
  }

  contains({ latitude, longitude }) {
    const [west, south, east, north] = this.data.bounds;
    return west <= longitude && longitude <= east && south <= latitude && latitude <= north;
  }

  /** Return the grid cell at `position` as a location, or undefined outside the region. */
  createPoint(position) {
    if (!this.grid || !this.contains(position)) return undefined;
    const center = this.grid.getCellCenter(position);
    const id = `${center.latitude.toFixed(3)},${center.longitude.toFixed(3)}`;
    return { key: `point:${id}`, kind: "point", id, ...center };
  }

  /** Return the official outlook at `location` as `{current, days, trend}`; payload.py lists the fields. */
  getOutlook(location) {
    if (location.kind !== "point") return location.outlook;
    const tile = [this.findTile(location), this.overview].find(({ outlooks }) => outlooks);
    return tile.outlooks.getRow(tile.grid.getCellIndex(location));
  }

  /** Return the hourly fields at `location` for one lead, or undefined if that hour is not loaded. */
  getHour(location, lead) {
    if (location.series) return mapValues(location.series, (values) => values[lead]);
    for (const tile of [this.findTile(location), this.overview]) {
      const fields = this.#decodedHours.get(this.#hourRequests.get(`${tile.name} ${lead}`));
      if (fields) return mapValues(fields, (values) => values[tile.grid.getCellIndex(location)]);
    }
    return undefined;
  }

  /** Return each hourly field at `location` as an array over leads. */
  loadSeries(location) {
    return loadOnce(this.#requests, `series ${location.key}`, async () => {
      const tile = await this.loadTile(this.findTile(location));
      if (location.series) return location.series;
      const cellIndex = tile.grid.getCellIndex(location);
      const loadRow = async (_, lead) => mapValues(await this.loadHour(tile, lead), (values) => values[cellIndex]);
      const rows = await Promise.all(Array.from({ length: this.leadCount }, loadRow));
      return Object.fromEntries(Object.keys(rows[0]).map((name) => [name, rows.map((row) => row[name])]));
    });
  }

  /** Display the days and hours of the time zone of `location`, and return whether that changed them. */
  selectTimezone(location) {
    const previous = this.timezoneIndex;
    this.timezoneIndex = this.getOutlook(location).current.timezone;
    return this.timezoneIndex !== previous;
  }

  /** The selected time zone's `{todayIndex, days}`: the day of issue, and each day's `end` and `leads`. */
  get timezone() {
    return this.data.timezones[this.timezoneIndex];
  }

  /** Return the hours since the issue time, by the reader's clock. */
  getAgeHours() {
    return (Date.now() / 1000 - this.data.issueTime) / 3600;
  }

  isStale() {
    return this.getAgeHours() > this.data.staleAfterHours;
  }

  /**
   * Return the days to display as `{index, offset}`, where `offset` is 0 for today in the selected time zone.
   * Days that have ended are omitted. If every day has ended, all are returned and `offset` is undefined.
   */
  listDays() {
    const { days } = this.timezone;
    const listIndicesAfter = (time) => [...days.keys()].filter((index) => days[index].end > time);
    const remaining = listIndicesAfter(Math.max(Date.now() / 1000, this.data.issueTime));
    if (remaining.length) return remaining.map((index) => ({ index, offset: index - remaining[0] }));
    return listIndicesAfter(this.data.issueTime).map((index) => ({ index }));
  }
}
