// Entry point of index.html: the state, its rendering, and the controls that change it.

import { formatFragment, loadLocationKey, parseFragment, parseLocationKey, saveLocationKey } from "./address.js";
import { LocationCard, createAqiChip, renderIssueNotices } from "./card.js";
import { HourlyChart } from "./chart.js";
import { createElement, getElement, preserveFocus, setChildren } from "./dom.js";
import { Forecast } from "./forecast.js";
import { formatLayerValue, loadScene, renderPeriodButtons } from "./layers.js";
import { Localizer } from "./localization.js";
import { MapView } from "./map.js";
import { renderColorLegend, renderSymbolLegend } from "./painting.js";
import { SearchBox, createSearchIndex } from "./search.js";

const INITIAL_ROW_COUNT = 10;
const ROW_COUNT_INCREMENT = 100;
const FRAME_MILLISECONDS = 300;
const ADDRESS_DELAY_MILLISECONDS = 200; // browsers limit how often the history may be replaced
const CLOCK_INTERVAL_MILLISECONDS = 60_000;
const MAX_INITIAL_ZOOM = 2.5;
const LOCAL_VIEW_COLUMN_COUNT = 160; // grid columns across the map, around a chosen location in a very large region

export const forecast = await Forecast.load(JSON.parse(getElement("data").textContent));
const { data } = forecast;
const [west, south, east, north] = data.bounds;
const defaultLocation =
  forecast.findLocation(data.defaultKey) ??
  forecast.createPoint({ latitude: (south + north) / 2, longitude: (west + east) / 2 });

const isVeryLarge = forecast.grid.columnCount > 4 * LOCAL_VIEW_COLUMN_COUNT;
const localZoom = isVeryLarge ? forecast.grid.columnCount / LOCAL_VIEW_COLUMN_COUNT : 1;
forecast.onLoadError = () => {
  getElement("load-error").hidden = false;
};

let state; // see parseFragment; `location` and `view` are undefined until the reader chooses them
let localizer;
let mapRequest; // identifies the latest call of renderMap
let playTimer;
let addressTimer;
const table = { kind: Object.keys(data.map.rankings)[0], rowCount: INITIAL_ROW_COUNT };

const getSelectedLocation = () => state.location ?? defaultLocation;
const listen = (id, type, handler) => getElement(id).addEventListener(type, handler);

const card = new LocationCard((period) => selectPeriod(period));
const chart = new HourlyChart(getElement("chart"), forecast, (lead) => selectPeriod({ type: "hour", lead }));
export const map = new MapView(getElement("map"), forecast, {
  onHover: renderReadout,
  onSelect(selected) {
    selectLocation(selected);
    getElement("readout-bar").scrollIntoView({ block: "nearest" });
  },
  onViewChange(view) {
    state.view = view;
    scheduleAddressUpdate();
  },
});
const searchBox = new SearchBox(getElement("search-form"), forecast.locations, {
  translate: (key) => localizer.translate(key),
  onSelect: selectAndFocusLocation,
});

function updateAddress(method = "replaceState") {
  clearTimeout(addressTimer);
  const address = Object.assign(new URL(location), { hash: formatFragment(forecast, state) });
  if (address.href !== location.href) history[method](null, "", address);
  getElement("newest").hash = address.hash;
}

function scheduleAddressUpdate() {
  clearTimeout(addressTimer);
  addressTimer = setTimeout(updateAddress, ADDRESS_DELAY_MILLISECONDS);
}

/** Display the state in the address, with the location `fallbackKey` if the address names none. */
async function restoreState(fallbackKey) {
  clearTimeout(addressTimer);
  const key = parseLocationKey(location.hash) ?? fallbackKey;
  const isName = Boolean(key) && !key.includes(":");
  if (isName || (key?.startsWith("place:") && !forecast.findLocation(key))) await forecast.loadTowns();
  const requested = isName ? createSearchIndex(forecast.locations)(key)[0] : forecast.findLocation(key);
  const chosen = requested ?? forecast.findLocation(fallbackKey);
  if (chosen?.kind === "point") await forecast.loadLocation(chosen);
  forecast.selectTimezone(chosen ?? defaultLocation);
  state = { ...parseFragment(forecast, location.hash), location: chosen };
  localizer = new Localizer(forecast, state.language);
  setPlaying(false);
  renderDocument();
  // In portrait a wide region would be a thin strip, so the default view fills the canvas around the location.
  const { width, height, fillingZoom } = map.projection;
  const zoom = width < 600 && height < 600 ? Math.min(fillingZoom, MAX_INITIAL_ZOOM) : 1;
  const initialZoom = chosen ? Math.max(zoom, localZoom) : zoom;
  const { latitude, longitude } = getSelectedLocation();
  map.setView(state.view ?? { latitude, longitude, zoom: initialZoom });
  await renderMap();
  updateAddress();
}

/** Select a location. This is the only change that adds a step to the browser's history. */
async function selectLocation(selected, minZoom) {
  updateAddress();
  state.location = selected;
  saveLocationKey(selected.key);
  map.revealLocation(selected, minZoom);
  updateAddress("pushState");
  if (selected.kind === "point") await forecast.loadLocation(selected);
  if (selected !== state.location) return; // superseded by a later call
  if (forecast.selectTimezone(selected)) renderTable();
  renderLocation();
  renderMap();
}

function focusCard() {
  getElement("name").focus({ preventScroll: true, focusVisible: document.activeElement.matches(":focus-visible") });
  getElement("summary").scrollIntoView({ block: "nearest" });
}

function selectAndFocusLocation(selected) {
  selectLocation(selected, localZoom);
  focusCard();
}

function updateState(changes) {
  Object.assign(state, changes);
  scheduleAddressUpdate();
  renderMap();
}

function selectPeriod(period) {
  setPlaying(false);
  updateState({ period });
}

function setPlaying(isPlaying) {
  clearInterval(playTimer);
  const advance = () => {
    if (map.canvas.getAttribute("aria-busy") === "true") return; // the previous hour is still loading
    updateState({ period: { type: "hour", lead: (state.period.lead + 1) % forecast.leadCount } });
  };
  playTimer = isPlaying ? setInterval(advance, FRAME_MILLISECONDS) : undefined;
  getElement("play").textContent = localizer.translate(isPlaying ? "pause" : "play");
  getElement("readout").setAttribute("aria-live", isPlaying ? "off" : "polite");
}

/** Render everything except the map, in the current language. */
function renderDocument() {
  const { text } = localizer;
  const otherLanguage = data.languages.find((code) => code !== state.language);
  const renderList = (id, items) => {
    setChildren(getElement(id).querySelector("ul"), ...items.map((item) => createElement("li", {}, item)));
    getElement(id).hidden = !items.length;
  };
  localizer.translateDocument();
  document.title = `${localizer.translate("title")}. ${text.issued}`;
  getElement("search").placeholder = localizer.translate("search");
  getElement("translated").textContent = localizer.translate("translated");
  getElement("small-print").textContent = text.smallPrint;
  getElement("table-note").textContent = text.tableNote;
  if (otherLanguage) {
    Object.assign(getElement("language"), {
      textContent: data.texts[otherLanguage].phrases.language,
      lang: otherLanguage,
      hidden: false,
    });
  }
  setChildren(
    getElement("layer"),
    ...Object.entries(text.layers).map(([value, label]) => createElement("option", { value }, label)),
  );
  const createCategoryRow = (range, category) => [
    createElement("dt", { class: `aqi-${category}` }, createElement("b", {}, range), " ", text.categories[category]),
    createElement("dd", {}, text.advice[category]),
  ];
  setChildren(getElement("categories"), ...text.scales.now.ranges.flatMap(createCategoryRow));
  renderList(
    "monitor-notices",
    text.monitorNotices.map(([, notice]) => notice),
  );
  renderList("skill", text.skill);
  renderList(
    "downloads",
    text.downloads.map(([href, title]) => createElement("a", { href }, title)),
  );
  renderIssueNotices(localizer);
  renderLocation();
  renderTable();
}

function renderLocation() {
  const selected = getSelectedLocation();
  card.render(localizer, selected);
  getElement("default-hint").hidden = Boolean(state.location) || !data.defaultKey;
  getElement("chart-title").textContent = `${localizer.translate("chart")}: ${localizer.formatName(selected)}`;
  renderVerification(selected);
  renderEmbedCode(selected);
}

/** Display yesterday's forecast and measurement at `selected`, or at the nearest location that has them. */
function renderVerification(selected) {
  const verified = forecast.locations.filter(({ index }) => index in localizer.text.verifications);
  const source = verified.includes(selected)
    ? selected
    : forecast.findNearest(selected, verified, data.map.nearbyRadiusKm);
  getElement("yesterday").textContent = source
    ? localizer.translate("yesterday", {
        where: localizer.formatMonitor(source, selected),
        result: localizer.text.verifications[source.index],
      })
    : "";
}

/** Display the HTML that embeds the card of `selected` in another site. */
function renderEmbedCode(selected) {
  const cardAddress = new URL("../latest/card.html", document.baseURI);
  cardAddress.hash = new URLSearchParams({ place: selected.key, lang: state.language });
  const frame = createElement("iframe", {
    src: cardAddress,
    title: `${localizer.translate("title")}: ${localizer.formatName(selected)}`,
    width: 380,
    height: 520,
    style: "border:0;max-width:100%",
  });
  getElement("embed").hidden = selected.kind === "point";
  getElement("embed-code").value = frame.outerHTML;
}

async function renderMap() {
  const { period, layer, showFires } = state;
  const { text } = localizer;
  const isHourly = period.type === "hour";
  const slider = getElement("lead");
  const selected = getSelectedLocation();
  const request = {};
  mapRequest = request;
  if (isHourly) {
    slider.value = period.lead;
    slider.setAttribute("aria-valuetext", localizer.hourRanges[period.lead]);
  }
  map.canvas.setAttribute("aria-busy", true);
  const needsTile = isHourly || selected.kind === "zone";
  const [field] = await Promise.all([
    loadScene(localizer, period, layer),
    needsTile && forecast.loadLocation(selected, period.lead),
  ]);
  if (request !== mapRequest) return; // superseded by a later call
  const scene = { ...field, showFires, selected };
  renderPeriodButtons(getElement("periods"), localizer, { period, lead: slider.valueAsNumber }, selectPeriod);
  getElement("hour-controls").hidden = !isHourly;
  getElement("layer").value = layer;
  getElement("fires").checked = showFires;
  const time = text.days[period.index]?.date ?? localizer.hourRanges[period.lead ?? 0];
  setChildren(getElement("legend-title"), createElement("b", {}, time), ` · ${scene.scale.title}`);
  renderColorLegend(getElement("legend"), scene.scale);
  renderSymbolLegend(getElement("symbols"), [scene], localizer);
  map.setScene(scene);
  renderReadout();
  chart.render(localizer, selected, period.lead);
}

/** Display the map's value at `hovered`, or else at the selected location. */
function renderReadout(hovered) {
  const { period, layer } = state;
  const target = hovered ?? getSelectedLocation();
  setChildren(
    getElement("readout"),
    createElement("b", {}, localizer.formatName(target)),
    " ",
    formatLayerValue(localizer, target, period, layer),
  );
}

function renderTable() {
  const days = forecast.listDays();
  const ranking = data.map.rankings[table.kind] ?? [];
  const createRow = (index) => {
    const area = forecast.locations[index];
    const outlook = forecast.getOutlook(area);
    const button = createElement(
      "button",
      { id: `row-${index}`, onclick: () => selectAndFocusLocation(area) },
      area.name,
    );
    const cells = [outlook.current, ...days.map((day) => outlook.days[day.index])];
    return createElement(
      "tr",
      {},
      createElement("th", { scope: "row" }, button),
      ...cells.map((cell) => createElement("td", {}, createAqiChip(localizer, cell))),
      createElement("td", { class: "trend" }, outlook.trend[state.language] || localizer.translate("edit_mark")),
    );
  };
  const createKindButton = (kind) =>
    createElement(
      "button",
      {
        id: `kind-${kind}`,
        "aria-pressed": kind === table.kind,
        onclick: () => updateTable({ kind, rowCount: INITIAL_ROW_COUNT }),
      },
      localizer.translate(`kinds_${kind}`),
    );
  const headings = [
    localizer.translate("place"),
    localizer.formatCurrentPeriod(),
    ...days.map((day) => localizer.formatDay(day)),
  ];
  getElement("table").hidden = !ranking.length;
  getElement("more-rows").hidden = ranking.length <= table.rowCount;
  preserveFocus(() => {
    setChildren(getElement("kinds"), ...Object.keys(data.map.rankings).map(createKindButton));
    setChildren(
      getElement("table").querySelector("thead tr"),
      ...headings.map((heading) => createElement("th", { scope: "col" }, heading)),
      createElement("th", { scope: "col", class: "trend" }, localizer.translate("expect")),
    );
    setChildren(getElement("table").querySelector("tbody"), ...ranking.slice(0, table.rowCount).map(createRow));
  });
}

function updateTable(changes) {
  Object.assign(table, changes);
  renderTable();
}

function selectDevicePosition() {
  const reportFailure = () => searchBox.showMessage(localizer.translate("not_located"));
  navigator.geolocation.getCurrentPosition(({ coords }) => {
    const point = forecast.createPoint(coords);
    if (point) selectAndFocusLocation(point);
    else reportFailure();
  }, reportFailure);
}

listen("locate", "click", selectDevicePosition);
listen("lead", "input", ({ target }) => selectPeriod({ type: "hour", lead: target.valueAsNumber }));
listen("layer", "change", ({ target }) => updateState({ layer: target.value }));
listen("fires", "change", ({ target }) => updateState({ showFires: target.checked }));
listen("play", "click", () => setPlaying(!playTimer));
listen("zoom", "click", ({ target }) => {
  const button = target.closest("button");
  if (button) map.applyZoomAction(button.value);
});
listen("show-card", "click", focusCard);
listen("more-rows", "click", () => updateTable({ rowCount: table.rowCount + ROW_COUNT_INCREMENT }));
listen("embed-code", "focus", ({ target }) => target.select());
listen("language", "click", ({ target }) => {
  state.language = target.lang;
  updateAddress();
  restoreState();
});
addEventListener("popstate", () => restoreState());

// A page that stays open is rendered again when a day ends or the forecast becomes stale.
const getClockState = () => JSON.stringify([forecast.listDays(), forecast.isStale()]);
let clockState = getClockState();
setInterval(() => {
  const previous = clockState;
  clockState = getClockState();
  if (clockState === previous) renderIssueNotices(localizer);
  else restoreState();
}, CLOCK_INTERVAL_MILLISECONDS);

getElement("newest").hidden = Boolean(document.querySelector("base")); // only the front page's copy has a <base>
getElement("locate").hidden = !navigator.geolocation || !isSecureContext;
getElement("fire-toggle").hidden = !data.map.fires.length && !data.map.plumes.length;
await restoreState(loadLocationKey());
if (!data.parts.towns) {
  // Not awaited, so that modules that import this one need not wait for a large region's towns.
  forecast.loadTowns().then(() => {
    searchBox.refresh();
    renderLocation();
    renderMap();
  });
}
