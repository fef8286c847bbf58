// Entry point of card.html, which an agency embeds in its own site. The address names the location and language.

import { LocationCard, renderIssueNotices } from "./card.js";
import { getElement } from "./dom.js";
import { Forecast } from "./forecast.js";
import { Localizer, selectLanguage } from "./localization.js";
import { createSearchIndex } from "./search.js";

const CLOCK_INTERVAL_MILLISECONDS = 60_000;

const forecast = await Forecast.load(JSON.parse(getElement("data").textContent));
const card = new LocationCard();

function render() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const localizer = new Localizer(forecast, selectLanguage(forecast.data.languages, parameters.get("lang")));
  const requested = parameters.get("place") ?? forecast.data.defaultKey ?? "";
  const place = forecast.findLocation(requested) ?? createSearchIndex(forecast.locations)(requested)[0];
  localizer.translateDocument();
  renderIssueNotices(localizer);
  getElement("outlook").hidden = !place;
  getElement("unknown-place").textContent = place ? "" : localizer.translate("unknown_place", { name: requested });
  getElement("full-forecast").hash = new URLSearchParams({
    ...(place && { place: place.key }),
    lang: localizer.language,
  });
  if (!place) return;
  forecast.selectTimezone(place);
  card.render(localizer, place);
}

addEventListener("hashchange", render);
setInterval(render, CLOCK_INTERVAL_MILLISECONDS);
render();
