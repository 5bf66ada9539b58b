// The pieces that every view is made of.

import { network } from "./api.js";
import { h, svg } from "./dom.js";
import { clock, ether, exact, short } from "./format.js";
import { href } from "./route.js";

export { href };

export const VERDICTS = ["accepted", "outranked", "late", "unverified", "absent", "fraud"];

// Each has a shape of its own, so that colour is never the only sign.
const SHAPES = {
  accepted: "M8 2.5a5.5 5.5 0 1 0 0 11a5.5 5.5 0 0 0 0-11",
  outranked: "M8 3.2a4.8 4.8 0 1 0 0 9.6a4.8 4.8 0 0 0 0-9.6",
  late: "M8 3.2a4.8 4.8 0 1 0 0 9.6a4.8 4.8 0 0 0 0-9.6M8 5.5V8h2.5",
  unverified: "M8 2.5 14 13H2z",
  absent: "M3.5 8h9",
  fraud: "m3.5 3.5 9 9m0-9-9 9",
  working: "M8 6.5a1.5 1.5 0 1 0 0 3a1.5 1.5 0 0 0 0-3",
  committed: "M5 5h6v6H5z",
  unjudged: "M4.5 4.5h7v7h-7z",
  cleared: "m3 8.5 3.5 3.5L13 4.5",
};

export function glyph(state) {
  const box = { viewBox: "0 0 16 16", "aria-hidden": "true" };
  return svg(`svg.glyph.${state}`, box, svg("path", { d: SHAPES[state] }));
}

/** Words that a user of the chain chose. `bdi` keeps their direction from spilling out. */
export function theirs(text) {
  return h("bdi.theirs", text);
}

export function node(address) {
  return h("a.hex", { href: `#/nodes/${address}`, title: address }, short(address));
}

/** For an address that need not be a node, such as a client's. */
export function account(address) {
  return h("a.hex", { href: href("/ledger", { address }), title: address }, short(address));
}

/** The parameters that name a job's deployment, where there are several to tell apart. */
export function deploymentOf(contract) {
  return { of: network.deployments.length > 1 ? contract : null };
}

export function jobLink(id, contract) {
  return h("a", { href: href(`/jobs/${id}`, deploymentOf(contract)) }, `#${id}`);
}

export function traced(source, ...content) {
  if (!source) return content;
  const { transaction, block } = source;
  const title = `Transaction ${transaction}, block ${block}`;
  return h("a.traced", { href: href("/ledger", { transaction }), title }, content);
}

export function money(wei, source) {
  const [number, unit] = ether(wei);
  const shown = h("span.money", { title: exact(wei) }, number, " ", h("span.unit", unit));
  return traced(source, shown);
}

export function moneyOrDash(wei, source) {
  return BigInt(wei) ? money(wei, source) : h("span.faint.none", "–");
}

export function when(source) {
  return traced(source, h("time", clock(source.time)));
}

export function section(title, aside, ...content) {
  const heading = h("header", h("h2", title), aside && h("div.aside", aside));
  return h("section", { key: title, "aria-label": title }, heading, content);
}

export function empty(...content) {
  return h("p.empty", content);
}

/** Each figure is [label, value, note]. */
export function figures(list) {
  const one = ([label, value, note]) =>
    h("div", h("dt", label), h("dd.value", value), note && h("dd.note", note));
  return h("dl.figures", list.map(one));
}

export function facts(pairs) {
  return h(
    "dl.facts",
    pairs.filter(Boolean).map(([k, v]) => h("div", { key: k }, h("dt", k), h("dd", v))),
  );
}

/**
 * Each column is [heading, cell, classes]. On a narrow screen rows stack, under their labels.
 * `keyOf` names a row, so that it keeps its focus and selection while others come and go.
 */
export function table(key, columns, rows, keyOf = (row) => row.id ?? row.address) {
  const used = columns.filter(Boolean);
  const head = used.map(([label, , classes = ""]) => h(`th${classes}`, { scope: "col" }, label));
  const line = (row) =>
    used.map(([label, cell, classes = ""]) =>
      h(`td${classes}`, { key: label, "data-label": label }, cell(row)),
    );
  const body = h(
    "tbody",
    rows.map((row) => h("tr", { key: keyOf(row) }, line(row))),
  );
  return h("div.scroll", { "data-key": key }, h("table.list", h("thead", h("tr", head)), body));
}

/** Links to the first page and the next, where there is one. `name` is the cursor's parameter. */
export function pager(page, path, query, [first, next], name = "cursor") {
  if (!page.next_cursor && !query[name]) return null;
  const link = (cursor, label) => h("a", { href: href(path, { ...query, [name]: cursor }) }, label);
  return h(
    "nav.pager",
    { "aria-label": `Pages of ${name === "cursor" ? "this list" : name}` },
    query[name] && link(null, first),
    page.next_cursor && link(page.next_cursor, next),
  );
}

/** In place of a page. `status` is that of the API's refusal, if it answered. */
export function failure({ status, message }) {
  const titles = { 404: "Not found", 409: "The chain has changed", 422: "That link is not valid" };
  return h(
    "div.blank",
    h("h1", titles[status] ?? "No connection"),
    h("p", status ? message : "The API did not answer."),
    h("a", { href: "#/" }, "Go to the jobs"),
  );
}
