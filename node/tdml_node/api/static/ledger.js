// The ledger: every event of the contracts.

import { get, orRefusal } from "./api.js";
import { chips, elsewhere, menu, searchBox } from "./controls.js";
import { h } from "./dom.js";
import { empty, href, pager } from "./parts.js";
import { entryTable, KINDS } from "./sentences.js";

export { entryTable };

export function load(_, { q, job, kind, address, transaction, cursor }) {
  return orRefusal(get("v1/ledger", { q, job, kind, address, transaction, cursor, limit: 50 }));
}

function refused({ status, message }, query) {
  if (status !== 409) return empty(message);
  const newest = h("a", { href: href("/ledger", { ...query, cursor: null }) }, "Newest entries");
  return empty("This page began at an entry that the chain has since dropped. ", newest);
}

export function draw(page, query) {
  const lede = query.transaction
    ? ["Transaction ", h("span.hex.whole", query.transaction)]
    : "Every event of the contracts, newest first.";
  const oneTransaction = query.transaction || /[0-9a-f]{64}/i.test(query.q);
  return h(
    "article",
    h("header.title", h("h1", "Ledger"), h("p.lede", lede)),
    h(
      "div.filters",
      searchBox(query),
      menu(query, "kind", "Event", [["", "All events"], ...KINDS.map((kind) => [kind, kind])]),
      chips(query, ["job", "address", "transaction"]),
      elsewhere(query),
    ),
    page.refusal
      ? refused(page.refusal, query)
      : entryTable(page.items, oneTransaction && "transaction"),
    !page.refusal && pager(page, "/ledger", query, ["Newest", "Older"]),
  );
}
