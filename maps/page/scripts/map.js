// An interactive map on a canvas, in the Mercator projection: viewport, input handling and hit testing.

import { clamp, findMinimum } from "./forecast.js";
import { paintScene } from "./painting.js";

const MAX_ZOOM = 40;
const ZOOM_STEP = 1.6;
const MAX_TAP_MOVEMENT_PIXELS = 8;
const TAP_TOLERANCE_PIXELS = 6;
const CURSOR_STEP_PIXELS = 12;
const MAX_WAITING_FRAME_COUNT = 12; // for a new scene's tiles, so that an animation does not flash the overview
const STEPS_PER_DEGREE = 1000; // of an encoded line
const DEGREES_PER_RADIAN = 180 / Math.PI;

const projectLatitude = (latitude) => Math.asinh(Math.tan(latitude / DEGREES_PER_RADIAN)) * DEGREES_PER_RADIAN;
const unprojectLatitude = (y) => Math.atan(Math.sinh(y / DEGREES_PER_RADIAN)) * DEGREES_PER_RADIAN;

/** Return a path in projected degrees from the output of `encode_line` in payload.py, one item for each line. */
function decodePath(lines) {
  const path = new Path2D();
  for (const deltas of lines) {
    let longitude = 0;
    let latitude = 0;
    for (let index = 0; index < deltas.length; index += 2) {
      longitude += deltas[index] / STEPS_PER_DEGREE;
      latitude += deltas[index + 1] / STEPS_PER_DEGREE;
      path[index ? "lineTo" : "moveTo"](longitude, projectLatitude(latitude));
    }
  }
  return path;
}

/** An immutable mapping between positions and the CSS pixels of a canvas. At zoom 1 the whole region fits. */
class Projection {
  /** `view` is `{latitude, longitude, zoom}`. Its center is moved as far as needed to keep the region in view. */
  constructor([west, south, east, north], width, height, view) {
    const bottom = projectLatitude(south);
    const top = projectLatitude(north);
    const scales = [width / (east - west), height / (top - bottom)];
    this.width = width;
    this.height = height;
    this.zoom = clamp(view.zoom, 1, MAX_ZOOM);
    this.fillingZoom = Math.max(...scales) / Math.min(...scales);
    this.pixelsPerDegree = this.zoom * Math.min(...scales);
    const clampCenter = (center, minimum, maximum, pixels) => {
      const margin = Math.min(pixels / this.pixelsPerDegree, maximum - minimum) / 2;
      return clamp(center, minimum + margin, maximum - margin);
    };
    this.centerX = clampCenter(view.longitude, west, east, width);
    this.centerY = clampCenter(projectLatitude(view.latitude), bottom, top, height);
  }

  toPixel({ latitude, longitude }) {
    return {
      x: this.width / 2 + (longitude - this.centerX) * this.pixelsPerDegree,
      y: this.height / 2 - (projectLatitude(latitude) - this.centerY) * this.pixelsPerDegree,
    };
  }

  toPosition({ x, y }) {
    return {
      longitude: this.centerX + (x - this.width / 2) / this.pixelsPerDegree,
      latitude: unprojectLatitude(this.centerY - (y - this.height / 2) / this.pixelsPerDegree),
    };
  }

  get centerPixel() {
    return { x: this.width / 2, y: this.height / 2 };
  }

  /** The visible `[west, south, east, north]`. */
  get bounds() {
    const southWest = this.toPosition({ x: 0, y: this.height });
    const northEast = this.toPosition({ x: this.width, y: 0 });
    return [southWest.longitude, southWest.latitude, northEast.longitude, northEast.latitude];
  }

  isVisible({ x, y }) {
    return x >= 0 && x <= this.width && y >= 0 && y <= this.height;
  }
}

export class MapView {
  view = { latitude: 0, longitude: 0, zoom: 1 };
  /** The markers `{location, x, y, radius}` and labels `{location, left, right, top, bottom}` last painted. */
  targets = { markers: [], labels: [] };
  /** The scene's field at full resolution, with its `tiles`, while few enough of them are visible. */
  detail;
  #detailRequest;
  #waitingFrameCount = 0;
  #scene;
  #frameRequest;
  #zonePaths = new Map();

  /**
   * `onHover` and `onSelect` receive the location under the pointer or the keyboard cursor, and `onSelect` also
   * the exact position. `onViewChange` receives the view after the reader pans or zooms.
   * Without `zoomOnWheel`, the wheel scrolls the page unless Ctrl is held.
   */
  constructor(canvas, forecast, { onHover, onSelect, onViewChange, zoomOnWheel = false }) {
    Object.assign(this, { canvas, forecast, onHover, onSelect, onViewChange, zoomOnWheel });
    const { boundaries, plumes } = forecast.data.map;
    this.boundaryPaths = Object.fromEntries(
      Object.entries(boundaries).map(([kind, lines]) => [kind, decodePath(lines)]),
    );
    this.plumePaths = plumes.map(({ density, outline }) => ({ density, path: decodePath([outline]) }));
    new ResizeObserver(() => this.#requestPaint()).observe(canvas);
    this.#listenToPointer();
    this.#listenToKeyboard();
  }

  get projection() {
    return new Projection(
      this.forecast.data.bounds,
      this.canvas.clientWidth || 1,
      this.canvas.clientHeight || 1,
      this.view,
    );
  }

  /** Display `scene`; painting.js lists its fields. */
  setScene(scene) {
    this.#scene = scene;
    this.detail = this.#detailRequest = undefined;
    this.#waitingFrameCount = MAX_WAITING_FRAME_COUNT;
    this.#requestPaint();
  }

  /** Set the view without calling `onViewChange`. */
  setView(view) {
    this.view = view;
    const { projection } = this;
    this.view = { ...projection.toPosition(projection.centerPixel), zoom: projection.zoom };
    this.#requestPaint();
  }

  /** Center the map on `location` with a zoom of at least `minZoom`, unless it is already visible at such a zoom. */
  revealLocation(location, minZoom = 1) {
    const { projection } = this;
    if (projection.zoom >= minZoom && projection.isVisible(projection.toPixel(location))) return;
    const zoom = Math.max(projection.zoom, minZoom);
    this.#changeView({ latitude: location.latitude, longitude: location.longitude, zoom });
  }

  /** Apply a zoom button: `action` is "in", "out" or "reset". Zooming in centers on the selection if it is visible. */
  applyZoomAction(action) {
    const { projection } = this;
    const selected = this.#scene?.selected;
    const zoom = { in: this.view.zoom * ZOOM_STEP, out: this.view.zoom / ZOOM_STEP, reset: 1 }[action];
    const isCentering = action === "in" && selected && projection.isVisible(projection.toPixel(selected));
    const { latitude, longitude } = isCentering ? selected : this.view;
    this.#changeView({ latitude, longitude, zoom });
  }

  /**
   * Return the location at `pixel`, or undefined outside the region.
   *
   * The priority follows the painting order: a monitor's marker, then a town's label, then either of them within
   * TAP_TOLERANCE_PIXELS, and last the grid cell.
   */
  findLocationAt(pixel) {
    const { markers, labels } = this.targets;
    const measureCenterDistance = ({ x, y }) => Math.hypot(x - pixel.x, y - pixel.y);
    const measureLabelDistance = ({ left, right, top, bottom }) =>
      Math.hypot(clamp(pixel.x, left, right) - pixel.x, clamp(pixel.y, top, bottom) - pixel.y);
    for (const tolerance of [0, TAP_TOLERANCE_PIXELS]) {
      const touched = markers.filter((marker) => measureCenterDistance(marker) <= marker.radius + tolerance);
      const target =
        findMinimum(touched, measureCenterDistance) ?? findMinimum(labels, measureLabelDistance, tolerance);
      if (target) return target.location;
    }
    return this.forecast.createPoint(this.projection.toPosition(pixel));
  }

  /** Return the outline of `zone`, which is empty until one of its tiles is loaded. */
  getZonePath(zone) {
    if (zone.outline && !this.#zonePaths.has(zone)) this.#zonePaths.set(zone, decodePath(zone.outline));
    return this.#zonePaths.get(zone) ?? new Path2D();
  }

  /** Return the first zone whose outline contains `position`, or undefined. */
  async findZoneAt(position) {
    const { zones } = await this.forecast.loadTile(this.forecast.findTile(position));
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    const y = projectLatitude(position.latitude);
    return zones.find((zone) => context.isPointInPath(this.getZonePath(zone), position.longitude, y, "evenodd"));
  }

  /** Start loading the visible tiles if they have changed, and return whether `detail` is waiting for any. */
  #requestDetail() {
    const { loadArrays, maxTileCount } = this.#scene;
    const tiles = this.forecast.listTiles(this.projection.bounds);
    if (tiles.length > maxTileCount) {
      this.detail = this.#detailRequest = undefined;
      return false;
    }
    const key = tiles.map(({ name }) => name).join();
    if (this.#detailRequest?.key !== key) {
      const request = { key, isPending: true };
      this.#detailRequest = request;
      const loading = this.forecast.loadMosaic(tiles, loadArrays).catch(this.forecast.onLoadError);
      loading.then((mosaic) => {
        if (request !== this.#detailRequest) return;
        request.isPending = false;
        this.detail = mosaic && { ...mosaic, tiles };
        this.#requestPaint();
      });
    }
    return this.#detailRequest.isPending;
  }

  #changeView(changes) {
    this.setView({ ...this.view, ...changes });
    this.onViewChange(this.view);
  }

  #panBy(deltaX, deltaY) {
    const { projection } = this;
    const { x, y } = projection.centerPixel;
    this.#changeView(projection.toPosition({ x: x - deltaX, y: y - deltaY }));
  }

  #zoomAround(pixel, factor) {
    const anchor = this.projection.toPosition(pixel);
    this.setView({ ...this.view, zoom: this.view.zoom * factor });
    const moved = this.projection.toPixel(anchor);
    this.#panBy(pixel.x - moved.x, pixel.y - moved.y);
  }

  #selectAt(pixel) {
    const location = this.findLocationAt(pixel);
    if (location) this.onSelect(location, this.projection.toPosition(pixel));
  }

  #listenToPointer() {
    const pointers = new Map();
    const getPixel = (event) => ({ x: event.offsetX, y: event.offsetY });
    const listen = (type, handler) => this.canvas.addEventListener(type, handler, { passive: false });
    let movementPixels = 0;
    listen("pointerdown", (event) => {
      if (event.button) return;
      movementPixels = pointers.size ? Infinity : 0;
      pointers.set(event.pointerId, getPixel(event));
      this.canvas.setPointerCapture(event.pointerId);
    });
    listen("pointermove", (event) => {
      const previous = pointers.get(event.pointerId);
      const current = getPixel(event);
      if (!previous) return this.onHover(this.findLocationAt(current));
      pointers.set(event.pointerId, current);
      movementPixels += Math.hypot(current.x - previous.x, current.y - previous.y);
      if (movementPixels < MAX_TAP_MOVEMENT_PIXELS) return;
      const other = [...pointers.values()].find((pixel) => pixel !== current);
      if (other) {
        const measureSpan = ({ x, y }) => Math.max(Math.hypot(x - other.x, y - other.y), 1);
        const midpoint = { x: (current.x + other.x) / 2, y: (current.y + other.y) / 2 };
        this.#zoomAround(midpoint, measureSpan(current) / measureSpan(previous));
      }
      this.#panBy((current.x - previous.x) / pointers.size, (current.y - previous.y) / pointers.size);
    });
    listen("pointerup", (event) => {
      if (pointers.delete(event.pointerId) && movementPixels < MAX_TAP_MOVEMENT_PIXELS) this.#selectAt(getPixel(event));
    });
    listen("pointercancel", (event) => pointers.delete(event.pointerId));
    listen("pointerleave", () => this.onHover(undefined));
    listen("touchmove", (event) => {
      if (event.touches.length > 1) event.preventDefault(); // one finger scrolls the page; two move the map
    });
    listen("wheel", (event) => {
      if (!this.zoomOnWheel && !event.ctrlKey && !event.metaKey) return; // a trackpad pinch sets ctrlKey
      event.preventDefault();
      this.#zoomAround(getPixel(event), event.deltaY < 0 ? 1.25 : 0.8);
    });
  }

  #listenToKeyboard() {
    this.canvas.addEventListener("blur", () => this.#setCursor(undefined));
    this.canvas.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      const direction = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
      const zoomFactor = { "+": ZOOM_STEP, "=": ZOOM_STEP, "-": 1 / ZOOM_STEP }[event.key];
      const { width, height, centerPixel } = this.projection;
      const cursor = this.cursor ?? centerPixel;
      if (direction) {
        const x = cursor.x + CURSOR_STEP_PIXELS * direction[0];
        const y = cursor.y + CURSOR_STEP_PIXELS * direction[1];
        const visible = { x: clamp(x, 0, width), y: clamp(y, 0, height) };
        this.#panBy(visible.x - x, visible.y - y);
        this.#setCursor(visible);
      } else if (zoomFactor) this.#zoomAround(cursor, zoomFactor);
      else if (event.key === "Enter") this.#selectAt(cursor);
      else return;
      event.preventDefault();
    });
  }

  #setCursor(pixel) {
    this.cursor = pixel;
    this.onHover(pixel && this.findLocationAt(pixel));
    this.#requestPaint();
  }

  /** Paint once on the next frame. The canvas has `aria-busy` until then, and while tiles load. */
  #requestPaint() {
    this.canvas.setAttribute("aria-busy", true);
    this.#frameRequest ??= requestAnimationFrame(() => {
      this.#frameRequest = undefined;
      if (!this.#scene || !this.canvas.clientWidth) return;
      const isLoading = this.#requestDetail();
      if (isLoading && this.#waitingFrameCount-- > 0) return this.#requestPaint();
      this.#waitingFrameCount = 0;
      this.targets = paintScene(this, this.#scene, isLoading || !this.detail);
      this.canvas.setAttribute("aria-busy", isLoading);
    });
  }
}
