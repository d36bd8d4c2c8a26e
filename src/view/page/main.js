// The page's header and keys, and the first drawing.

import { drawCode, nextHotSpot } from "./code.js";
import { layOutFlame } from "./flame.js";
import { data } from "./model.js";
import { state, tally, update, views } from "./state.js";
import { drawTable } from "./table.js";
import { drawTimeline } from "./timeline.js";
import { byId, grouped, make } from "./widgets.js";

const searchBox = /** @type {HTMLInputElement} */ (byId("search"));
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

/** @returns {void} */
function drawHeader() {
  const isPart = state.to > 0 || state.threads.length > 0;
  const range = state.to > 0 ? `, ${state.from.toFixed(3)} to ${state.to.toFixed(3)} s` : "";
  byId("selection").textContent = isPart ? `${grouped(tally.samples)} selected${range}` : "";
  byId("reset").hidden = !isPart;
  if (searchBox.value !== state.search) searchBox.value = state.search;
  document.documentElement.dataset.theme = state.theme;
  document.querySelector("main")?.classList.toggle("expanded", state.expand > 0);
  byId("expand").textContent = state.expand ? "Shrink" : "Expand";
}

byId("heading").textContent = data.heading;
if (data.warnings.length > 0) {
  const [first, ...rest] = data.warnings;
  byId("warnings").firstElementChild?.append(rest.length > 0 ? `${first} (${rest.length} more)` : first);
  byId("warnings").append(...rest.map((warning) => make("p", "", warning)));
  byId("warnings").hidden = false;
}

searchBox.oninput = () => update({ search: searchBox.value });
byId("reset").onclick = () => update({ from: 0, to: 0, threads: [] });
byId("expand").onclick = () => update({ expand: Number(!state.expand) });
byId("next-hot").onclick = nextHotSpot;
byId("theme").onclick = () => {
  const isDark = state.theme ? state.theme === "dark" : prefersDark.matches;
  update({ theme: isDark ? "light" : "dark" });
};
addEventListener("keydown", (event) => {
  if (event.target === searchBox || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/") searchBox.focus();
  else if (event.key === "n") nextHotSpot();
  else if (event.key === "c") byId("expand").click();
  else return;
  event.preventDefault();
});

views.push(drawHeader, drawTimeline, layOutFlame, drawTable, drawCode);
prefersDark.onchange = () => update({});
new ResizeObserver(() => update({})).observe(byId("code-pane"));
