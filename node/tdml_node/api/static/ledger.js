// The ledger: every event of the contracts.

import { get } from "./api.js";
import { h } from "./dom.js";
import { short } from "./format.js";
import { href, pager } from "./parts.js";
import { entryTable, KINDS } from "./sentences.js";

export { entryTable };

export async function load(_, { job, kind, address, transaction, cursor }) {
  return get("v1/ledger", { job, kind, address, transaction, cursor, limit: 50 });
}

function filters(query) {
  const go = (changes) => {
    document.activeElement.blur();
    location.hash = href("/ledger", { ...query, cursor: null, ...changes });
  };
  const search = ({ target }) => {
    const text = target.value.trim().replace(/^#/, "");
    const name = text.length > 50 ? "transaction" : /^\d{1,15}$/.test(text) ? "job" : "address";
    go({ [name]: text });
  };
  const option = (kind) => h("option", { selected: kind === query.kind }, kind);
  const chip = (name) =>
    query[name] &&
    h(
      "a.chip",
      {
        href: href("/ledger", { ...query, cursor: null, [name]: null }),
        title: "Remove this filter",
      },
      `${name} ${name === "job" ? query[name] : short(query[name])} ×`,
    );
  const hint = "Address, transaction or job number";
  return h(
    "div.filters",
    h("input", { type: "search", placeholder: hint, "aria-label": hint, change: search }),
    h(
      "select",
      { "aria-label": "Event", change: ({ target }) => go({ kind: target.value }) },
      h("option", { value: "" }, "All events"),
      KINDS.map(option),
    ),
    ["job", "address", "transaction"].map(chip),
  );
}

export function draw(page, query) {
  const lede = query.transaction
    ? ["Transaction ", h("span.hex.whole", query.transaction)]
    : "Every event of the contracts, newest first.";
  return h(
    "article",
    h("header.title", h("h1", "Ledger"), h("p.lede", lede)),
    filters(query),
    entryTable(page.items, query.transaction && "transaction"),
    pager(page, "/ledger", query, ["Newest", "Older"]),
  );
}
