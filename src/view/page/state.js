// What the user has selected. It lives in the URL, so that a link or a reload shows the same.

import { Tally, data } from "./model.js";

/** @returns {State} */
function fromUrl() {
  const query = new URLSearchParams(location.hash.slice(1));
  const number = (/** @type {string} */ name) => Math.max(Number(query.get(name)) || 0, 0);
  const index = (/** @type {string} */ name, /** @type {unknown[]} */ table) =>
    number(name) in table ? number(name) : 0;
  return {
    from: number("from"),
    to: number("to"),
    threads: (query.get("threads") ?? "")
      .split(",")
      .map(Number)
      .filter((id) => id > 0 && id in data.threads),
    label: index("label", data.labels),
    zoom: index("zoom", data.nodeParent),
    search: query.get("search") ?? "",
    sort: query.get("sort") ?? "",
    theme: query.get("theme") ?? "",
    expand: number("expand"),
  };
}

/**
 * Zero or empty is each field's default.
 * @typedef {object} State
 * @property {number} from
 * @property {number} to
 * @property {number[]} threads
 * @property {number} label The function whose code is shown.
 * @property {number} zoom A node.
 * @property {string} search
 * @property {string} sort A column, after a minus sign if it is reversed.
 * @property {string} theme
 * @property {number} expand
 */
export const state = fromUrl();

/** @returns {Tally} */
const count = () => new Tally(state.from, state.to || Infinity, state.threads);
export let tally = count();

/** @type {(() => void)[]} */
export const views = [];
let [needsCount, isScheduled, urlTimer] = [false, false, 0];

/**
 * Changes the state, and redraws once before the next frame.
 * @param {Partial<State>} changes
 * @returns {void}
 */
export function update(changes) {
  Object.assign(state, changes);
  needsCount ||= "from" in changes || "threads" in changes;
  // Browsers limit how often the URL may change.
  clearTimeout(urlTimer);
  urlTimer = setTimeout(() => {
    const fields = Object.entries(state).map(([name, value]) => [name, String(value || "")]);
    history.replaceState(null, "", `#${new URLSearchParams(fields.filter(([, value]) => value))}`);
  }, 100);
  if (isScheduled) return;
  isScheduled = true;
  requestAnimationFrame(() => {
    if (needsCount) tally = count();
    needsCount = isScheduled = false;
    views.forEach((view) => view());
  });
}

addEventListener("hashchange", () => update(fromUrl()));

/**
 * The label of the selected function, or of the hottest.
 * @returns {number}
 */
export function selected() {
  return state.label || tally.self.reduce((best, samples, label) => (samples > tally.self[best] ? label : best), 0);
}

/**
 * For each label, whether the search finds it.
 * @returns {boolean[]}
 */
export function found() {
  const wanted = state.search.toLowerCase();
  return data.labels.map(([name, module]) => !wanted || `${module}!${name}`.toLowerCase().includes(wanted));
}
