// Search of locations by name, and the combobox that uses it.

import { createElement, setChildren } from "./dom.js";

const MAX_RESULT_COUNT = 6;
const ABBREVIATIONS = new Map([
  ["saint", "st"],
  ["mount", "mt"],
  ["fort", "ft"],
]);
const KIND_RANKS = { place: 0, town: 0, zone: 1, monitor: 2 };

/** Split `text` into lower-case words without accents or punctuation. */
function tokenize(text) {
  const unaccented = text.normalize("NFD").replace(/[\p{M}'’]/gu, "");
  return unaccented.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];
}

const abbreviate = (word) => ABBREVIATIONS.get(word) ?? word;

/**
 * Return a function that lists the `locations` matching a query, best first.
 *
 * Every word of the query must start a word of a location's name or `keywords` (its state). Locations whose whole
 * name starts the query come first, then those whose name starts with its first word; in each group, towns precede
 * zones and monitors, and towns in the agency's state precede others.
 */
export function createSearchIndex(locations) {
  const entries = locations.map((location) => ({
    location,
    nameWords: tokenize(location.name.replace(/, \w\w$/, "")).map(abbreviate),
    words: tokenize(`${location.fullName} ${location.keywords ?? ""}`),
  }));
  return (query) => {
    const queryWords = tokenize(query);
    if (!queryWords.length) return [];
    const isMatch = ({ words }) =>
      queryWords.every((queryWord) =>
        words.some((word) => word.startsWith(queryWord) || abbreviate(word) === abbreviate(queryWord)),
      );
    const rankName = ({ nameWords }) => {
      if (nameWords.every((word, index) => word === abbreviate(queryWords[index]))) return 0;
      return nameWords[0].startsWith(queryWords[0]) ? 1 : 2;
    };
    const compareEntries = (first, second) =>
      rankName(first) - rankName(second) ||
      KIND_RANKS[first.location.kind] - KIND_RANKS[second.location.kind] ||
      Boolean(second.location.inHomeState) - Boolean(first.location.inHomeState);
    const matches = entries.filter(isMatch).sort(compareEntries);
    return matches.map(({ location }) => location);
  };
}

/** An ARIA combobox over the search `form`, which holds an input, a listbox and a status element. */
export class SearchBox {
  #results = [];
  #activeIndex = 0;

  /** `translate(key)` returns a phrase, and `onSelect(location)` receives the reader's choice. */
  constructor(form, locations, { translate, onSelect }) {
    Object.assign(this, { translate, onSelect });
    this.input = form.querySelector("input");
    this.listbox = form.querySelector("[role=listbox]");
    this.status = form.querySelector("[role=status]");
    let search;
    let indexedCount; // `locations` grows when a large region's towns arrive
    this.input.addEventListener("input", () => {
      if (indexedCount !== locations.length) search = createSearchIndex(locations);
      indexedCount = locations.length;
      const query = this.input.value.trim();
      const results = query ? search(query).slice(0, MAX_RESULT_COUNT) : [];
      this.#showResults(results, query && !results.length ? translate("no_match") : "");
    });
    this.input.addEventListener("keydown", (event) => this.#handleKey(event));
    this.input.addEventListener("blur", () => this.#showResults([], ""));
    this.listbox.addEventListener("mousedown", (event) => event.preventDefault()); // keeps the focus in the input
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#results.length) this.#select(this.#results[this.#activeIndex]);
      else this.input.dispatchEvent(new Event("input"));
    });
  }

  /** Search again for the text that the reader is typing, if any. */
  refresh() {
    if (this.input.value && document.activeElement === this.input) this.input.dispatchEvent(new Event("input"));
  }

  showMessage(message) {
    this.#showResults([], message);
  }

  #handleKey(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") this.#showResults([], "");
    if (!step || !this.#results.length) return;
    event.preventDefault();
    this.#showResults(this.#results, "", (this.#activeIndex + step + this.#results.length) % this.#results.length);
  }

  #select(location) {
    this.input.value = "";
    this.#showResults([], "");
    this.onSelect(location);
  }

  #showResults(results, message, activeIndex = 0) {
    this.#results = results;
    this.#activeIndex = activeIndex;
    const options = results.map((location, index) =>
      createElement(
        "li",
        {
          id: `result-${index}`,
          role: "option",
          "aria-selected": index === activeIndex,
          onclick: () => this.#select(location),
        },
        location.fullName,
        KIND_RANKS[location.kind] > 0 && createElement("small", {}, this.translate(`kind_${location.kind}`)),
      ),
    );
    setChildren(this.listbox, ...options).hidden = !options.length;
    this.status.textContent = message;
    this.input.setAttribute("aria-expanded", options.length > 0);
    this.input.setAttribute("aria-activedescendant", options[activeIndex]?.id ?? "");
  }
}
