// The search box and the filters. Each writes to the URL, and shows what the URL says.

import { h, joined } from "./dom.js";
import { capital, short } from "./format.js";
import { href, route } from "./route.js";

const TYPING_MS = 250;
const SEARCHED = ["jobs", "nodes", "rewards", "ledger"];

let timer = null;
let typedTo = null;

/** The first page of the present list, under other filters. */
function filtered(changes) {
  const { name, query } = route();
  const places = { cursor: null, jobs: null, rounds: null, of: null };
  return href(`/${name}`, { ...query, ...places, ...changes });
}

/** One search is one step in the history, however many keys it took. */
function searchFor(text, finished) {
  clearTimeout(timer);
  const q = text.trim();
  if (q !== (route().query.q ?? "")) {
    const target = filtered({ q, address: null, transaction: null });
    if (typedTo === location.hash) location.replace(target);
    else location.hash = target;
    typedTo = location.hash;
  }
  if (finished) typedTo = null;
}

addEventListener("hashchange", () => {
  if (location.hash === typedTo) return;
  clearTimeout(timer);
  typedTo = null;
  const [box, q] = [document.getElementById("search"), route().query.q ?? ""];
  if (box && box.value.trim() !== q) box.value = q;
});

export function searchBox(query, hint = "Address, job number or transaction") {
  const input = ({ target }) => {
    clearTimeout(timer);
    timer = setTimeout(searchFor, TYPING_MS, target.value, false);
  };
  const change = ({ target }) => searchFor(target.value, true);
  return h(
    "input",
    { id: "search", type: "search", placeholder: hint, "aria-label": `Search: ${hint}` },
    { defaultValue: query.q ?? "", spellcheck: false, autocomplete: "off", autocapitalize: "off" },
    { maxlength: 2000, input, change },
  );
}

/** `options` are [value, label], and the first filters nothing. */
export function menu(query, name, label, options) {
  const change = ({ target }) => (location.hash = filtered({ [name]: target.value }));
  const chosen = (value) => value.toLowerCase() === (query[name] ?? "").toLowerCase();
  const option = ([value, text]) => h("option", { value, selected: chosen(value) }, text);
  return h("select", { "aria-label": label, change }, options.map(option));
}

export function deploymentMenu(query, deployments) {
  const option = ({ contract, version }) => [contract, `Contracts version ${version}`];
  const options = [["", "Any deployment"], ...deployments.map(option)];
  return deployments.length > 1 && menu(query, "contract", "Deployment", options);
}

export function choices(query, name, values) {
  const link = (value) => {
    const current = (query[name] ?? null) === value ? "true" : null;
    return h("a", { href: filtered({ [name]: value }), "aria-current": current }, value ?? "all");
  };
  return h("nav.choices", { "aria-label": capital(name) }, [null, ...values].map(link));
}

/** For the filters that a link has set, and that no other control shows. */
export function chips(query, names) {
  const chip = (name) => {
    const text = `${name} ${name === "job" ? query[name] : short(query[name])}`;
    const label = `Remove the filter ${text}`;
    return h("a.chip", { href: filtered({ [name]: null }), "aria-label": label }, `${text} ×`);
  };
  return names.map((name) => query[name] && chip(name));
}

/** The same search in the other lists. A client, for one, is among the jobs and not the nodes. */
export function elsewhere({ q }) {
  const others = SEARCHED.filter((name) => name !== route().name);
  const links = others.map((name) => h("a", { href: href(`/${name}`, { q }) }, name));
  return q && h("p.elsewhere", "Search for it in ", joined(links, " · "));
}
