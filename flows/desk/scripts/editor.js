// The table of areas by day: selection of cells by mouse and keyboard, and the form that edits them.
//
// Each cell is a checkbox of the form #editor, with the value `[kind, id, date]` as JSON.

import { getElement } from "../page/dom.js";

const ARROW_STEPS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

const listCheckboxes = (container) => [...container.querySelectorAll("input[name=cell]")];

export class OutlookEditor {
  #anchorId; // the cell from which a Shift-click extends the selection
  #kind;

  constructor() {
    this.form = getElement("editor");
    this.container = getElement("outlook");
    this.container.addEventListener("click", (event) => this.#handleClick(event));
    this.container.addEventListener("keydown", (event) => this.#handleKey(event));
    this.form.addEventListener("change", () => this.#updateFields());
    this.form.addEventListener("reset", () => setTimeout(() => this.render())); // the event precedes the reset
    this.showKind(getElement("kinds").firstElementChild?.value);
  }

  listRows() {
    return [...this.container.querySelectorAll("tbody tr")];
  }

  findRow(key) {
    return this.listRows().find((row) => row.dataset.key === key);
  }

  listSelectedCells() {
    return listCheckboxes(this.container).filter(({ checked }) => checked);
  }

  showKind(kind) {
    this.#kind = kind;
    this.render();
  }

  /** Show the kind of area that `row` belongs to, and scroll to the row. */
  revealRow(row) {
    this.showKind(row.parentNode.dataset.kind);
    row.scrollIntoView({ block: "nearest" });
  }

  /** Select exactly the cells in `row`, and move the focus to the form. */
  selectRow(row) {
    for (const checkbox of listCheckboxes(this.container)) checkbox.checked = row.contains(checkbox);
    this.revealRow(row);
    this.form.elements.category[0].focus();
  }

  /** Update the visible rows and the form after the selection or the table has changed. */
  render() {
    for (const body of this.container.querySelectorAll("tbody")) body.hidden = body.dataset.kind !== this.#kind;
    for (const button of getElement("kinds").children) button.setAttribute("aria-pressed", button.value === this.#kind);
    const selected = this.listSelectedCells();
    const names = [...new Set(selected.map((checkbox) => checkbox.closest("tr").dataset.name))];
    const dates = [...new Set(selected.map((checkbox) => checkbox.dataset.day))];
    const summarize = (items, plural) => (items.length > 2 ? `${items.length} ${plural}` : items.join(" and "));
    this.form.hidden = !selected.length;
    getElement("selection").textContent = `${summarize(names, "areas")} · ${summarize(dates, "days")}`;
    getElement("save-edit").textContent = `Save ${selected.length} ${selected.length === 1 ? "cell" : "cells"}`;
    this.#updateFields();
  }

  /** Limit the AQI to the chosen category. Returning a cell to the model needs neither an AQI nor a reason. */
  #updateFields() {
    const { aqi, reason } = this.form.elements;
    const choice = this.form.querySelector("[name=category]:checked");
    aqi.disabled = choice?.value === "model";
    reason.disabled = aqi.disabled;
    aqi.min = choice?.dataset.min ?? 0;
    aqi.max = choice?.dataset.max ?? "";
  }

  #listVisibleCells() {
    return [...this.container.querySelectorAll("tbody:not([hidden]) tr")].map(listCheckboxes);
  }

  #locateCell(cells, id) {
    const row = cells.findIndex((checkboxes) => checkboxes.some((checkbox) => checkbox.id === id));
    return row < 0 ? undefined : [row, cells[row].findIndex((checkbox) => checkbox.id === id)];
  }

  #handleClick({ target, shiftKey }) {
    if (target.matches("#kinds button")) return this.showKind(target.value);
    if (target.matches("[data-column]")) this.#toggleColumn(target.dataset.column);
    else if (target.name === "cell") this.#selectCell(target, shiftKey);
    else return;
    this.render();
    target.scrollIntoView({ block: "nearest" }); // showing the form shrinks the table
  }

  #toggleColumn(columnIndex) {
    const column = this.#listVisibleCells().map((checkboxes) => checkboxes[columnIndex]);
    const isSelecting = column.some(({ checked }) => !checked);
    for (const checkbox of column) checkbox.checked = isSelecting;
  }

  /** Make `checkbox` the anchor. With `isRange`, first copy its state to the block between it and the last anchor. */
  #selectCell(checkbox, isRange) {
    const cells = this.#listVisibleCells();
    const anchor = this.#locateCell(cells, this.#anchorId);
    if (isRange && anchor) {
      const corner = this.#locateCell(cells, checkbox.id);
      const sliceRange = (items, axis) =>
        items.slice(Math.min(anchor[axis], corner[axis]), Math.max(anchor[axis], corner[axis]) + 1);
      for (const cell of sliceRange(cells, 0).flatMap((row) => sliceRange(row, 1))) cell.checked = checkbox.checked;
    }
    this.#anchorId = checkbox.id;
    if (this.form.hidden && checkbox.dataset.reason) this.#fillForm(checkbox.dataset);
  }

  #fillForm({ category, aqi, reason }) {
    this.form.elements.category[category].checked = true;
    this.form.elements.aqi.value = aqi;
    this.form.elements.reason.value = reason;
  }

  #handleKey(event) {
    if (event.key === "Escape") this.form.reset();
    if (event.target.name !== "cell") return;
    if (event.key === "Enter") {
      event.preventDefault(); // which would submit the form
      if (!event.target.checked) event.target.click();
      (this.form.querySelector("[name=category]:checked") ?? this.form.elements.category[0]).focus();
    } else if (event.key in ARROW_STEPS) {
      event.preventDefault();
      const cells = this.#listVisibleCells();
      const [row, column] = this.#locateCell(cells, event.target.id);
      const [rowStep, columnStep] = ARROW_STEPS[event.key];
      cells[row + rowStep]?.[column + columnStep]?.focus();
    }
  }
}
