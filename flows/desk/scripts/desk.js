// Entry point of the desk. The server renders every table; this module posts forms and swaps in the new markup.
//
// The page's address names one issue, and every request is relative to it, so the issue on display never changes
// unless the forecaster follows a link to another.

import { getElement, preserveFocus } from "../page/dom.js";
import { Forecast } from "../page/forecast.js";
import { SearchBox } from "../page/search.js";
import { MapComparison } from "./comparison.js";
import { OutlookEditor } from "./editor.js";

const POLL_INTERVAL_MILLISECONDS = 10_000;
const SEARCH_PHRASES = {
  no_match: "No place, zone or monitor in this issue has that name.",
  kind_zone: "Zone",
  kind_monitor: "Monitor",
};
const CONNECTION_ERROR =
  "The desk does not answer. Check that `smokecal desk` is running, and open the address that it printed.";

const editor = new OutlookEditor();
export let comparison;
let areaKey;
let revision = document.body.dataset.revision;
let isPosting = false;

function showMessage(text, isError = false) {
  Object.assign(getElement("message"), { textContent: text, className: isError ? "notice error" : "notice" });
}

async function fetchDocument(address) {
  const response = await fetch(address);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

/** Replace each `data-region` element by its counterpart in `source`, except those with unsaved text. */
function replaceRegions(source) {
  const hasUnsavedText = (region) =>
    [...region.querySelectorAll("textarea, input[type=text]")].some(
      ({ value, defaultValue }) => value !== defaultValue,
    );
  const selectedIds = editor.listSelectedCells().map(({ id }) => id);
  preserveFocus(() => {
    for (const replacement of source.querySelectorAll("[data-region]")) {
      const region = getElement(replacement.id);
      if (!hasUnsavedText(region)) region.replaceChildren(...replacement.childNodes);
    }
    for (const checkbox of selectedIds.map(getElement).filter(Boolean)) checkbox.checked = true;
    for (const row of editor.listRows()) row.classList.toggle("selected", row.dataset.key === areaKey);
    editor.render();
  });
}

/** Show that a request failed, which `fetch` signals with a TypeError. Any other error is thrown again. */
function reportFailedRequest(error) {
  if (!(error instanceof TypeError)) throw error;
  showMessage(CONNECTION_ERROR, true);
}

async function loadMap() {
  const response = await fetch("map.json");
  const mapData = await response.json();
  getElement("comparison").hidden = !mapData;
  getElement("no-map").hidden = Boolean(mapData);
  getElement("chart").hidden = !mapData;
  if (!mapData) return;
  const forecast = await Forecast.load(mapData, "files/");
  await forecast.loadTowns();
  for (const area of areas) {
    const { fullName = area.name, keywords } = forecast.findLocation(area.key) ?? {};
    Object.assign(area, { fullName, keywords });
  }
  comparison = new MapComparison(forecast, { listEdits, onSelect: revealArea });
}

async function loadArea() {
  const key = areaKey;
  const source = key && (await fetchDocument(`area?${new URLSearchParams({ key })}`));
  if (source && key === areaKey) replaceRegions(source);
}

async function refreshRegions() {
  const source = await fetchDocument(".");
  if (!source.getElementById("issue")) return location.reload(); // the server's page says why the issue is gone
  revision = source.body.dataset.revision;
  replaceRegions(source);
  await Promise.all([loadArea(), comparison?.render()]);
}

async function selectArea(key) {
  areaKey = key;
  history.replaceState(null, "", `#${new URLSearchParams({ area: key })}`);
  for (const form of getElement("monitor").querySelectorAll("form")) form.reset();
  const row = editor.findRow(key);
  if (row) editor.revealRow(row);
  getElement("area").scrollTop = 0;
  await Promise.all([loadArea(), comparison?.selectArea(key)]).catch(reportFailedRequest);
}

function selectTab(name) {
  for (const button of getElement("sections").children) {
    button.setAttribute("aria-pressed", button.value === name);
    getElement(button.value).hidden = button.value !== name;
  }
}

function revealArea(key) {
  selectTab("outlook");
  selectArea(key);
}

/** Post `form` and display the server's reply. Only one request runs at a time, so a double click posts once. */
async function postForm(form, submitter) {
  if (isPosting) return;
  isPosting = true;
  document.body.setAttribute("aria-busy", true);
  showMessage(form.dataset.progress ?? "");
  try {
    const body = new URLSearchParams(new FormData(form, submitter));
    const response = await fetch(submitter?.getAttribute("formaction") ?? form.getAttribute("action"), {
      method: "POST",
      body,
    });
    const isJson = response.headers.get("content-type") === "application/json";
    const reply = isJson ? await response.json() : { message: await response.text() };
    if (reply.address) return location.assign(reply.address + location.hash);
    if (response.ok) form.reset();
    await refreshRegions();
    showMessage(reply.message, !response.ok);
  } catch {
    showMessage(CONNECTION_ERROR, true);
  } finally {
    isPosting = false;
    document.body.removeAttribute("aria-busy");
  }
}

/** Refresh the page's regions if an issue has arrived or a decision was made elsewhere. */
async function pollRevision() {
  if (isPosting || document.hidden) return;
  try {
    const response = await fetch("revision");
    if (!response.ok) showMessage(CONNECTION_ERROR, true);
    else if ((await response.text()) !== revision) await refreshRegions();
  } catch {
    showMessage(CONNECTION_ERROR, true);
  }
}

function listEdits(date) {
  const checkboxes = document.querySelectorAll(`input[data-date="${date}"][data-reason]`);
  return [...checkboxes].map((checkbox) => ({
    key: checkbox.closest("tr").dataset.key,
    category: Number(checkbox.dataset.category),
  }));
}

document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  event.preventDefault();
  postForm(event.target, event.submitter);
});
document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!isPosting && event.detail === 1) showMessage("");
  if (!button) return;
  if (event.detail > 1 && button.form) {
    event.preventDefault(); // the first click may have replaced the button
  } else if (button.closest("#monitors")) {
    selectArea(button.dataset.area).then(() => getElement("monitor").scrollIntoView({ block: "start" }));
  } else if (button.dataset.area) {
    selectArea(button.dataset.area);
  } else if (button.parentNode.id === "sections") {
    selectTab(button.value);
  } else if (button.id === "edit-area") {
    selectTab("outlook");
    editor.selectRow(editor.findRow(areaKey));
  }
});
document.addEventListener("keydown", (event) => {
  const isUndo = (event.ctrlKey || event.metaKey) && event.key === "z" && !event.shiftKey;
  const isTextField = event.target.matches("textarea, [type=text], [type=search], [type=number]");
  if (isUndo && !isTextField) getElement("undo").click();
});
document.addEventListener("visibilitychange", pollRevision);
addEventListener("pageshow", pollRevision);
addEventListener("focus", pollRevision);
setInterval(pollRevision, POLL_INTERVAL_MILLISECONDS);

const areas = editor
  .listRows()
  .map(({ dataset: { key, name }, parentNode }) => ({ key, name, fullName: name, kind: parentNode.dataset.kind }));
new SearchBox(getElement("search-form"), areas, {
  translate: (key) => SEARCH_PHRASES[key],
  onSelect: ({ key }) => revealArea(key),
});

document.body.inert = false;

await loadMap().catch(reportFailedRequest);
const initialKey = new URLSearchParams(location.hash.slice(1)).get("area") ?? areas[0]?.key;
await (initialKey ? selectArea(initialKey) : comparison?.render());
