// The nodes, and one node with its earnings and history.

import { get } from "./api.js";
import { h, joined } from "./dom.js";
import { bytes, capital, count, short } from "./format.js";
import { legend } from "./grid.js";
import { entryTable } from "./ledger.js";
import {
  choices,
  empty,
  figures,
  glyph,
  href,
  money,
  moneyOrDash,
  node,
  pager,
  section,
  table,
  theirs,
  VERDICTS,
  when,
} from "./parts.js";
import { rewardTable } from "./rewards.js";

export async function load(address, { role, cursor }) {
  if (!address) return { page: await get("v1/nodes", { role, cursor, limit: 50 }) };
  const one = await get(`v1/nodes/${address}`);
  const [rewards, entries] = await Promise.all([
    get("v1/rewards", { address, limit: 10 }),
    get("v1/ledger", { address, limit: 15 }),
  ]);
  return { one, rewards, entries };
}

export function draw(data, query) {
  return data.one ? profile(data) : list(data.page, query);
}

function roleOf({ role, admitted }) {
  return role === "validator" && !admitted ? "validator, not admitted" : role;
}

function hardware({ hardware }) {
  if (!hardware) return h("span.faint", "unreadable listing");
  const rest = `${count(hardware.threads, "thread")} · ${bytes(hardware.memory_bytes)}`;
  return [theirs(hardware.device), " ", h("span.faint.together", `· ${rest}`)];
}

function record({ address, verdicts }) {
  const given = VERDICTS.filter((verdict) => verdicts[verdict]);
  if (!given.length) return h("span.faint.none", "–");
  const one = (verdict) =>
    h(
      "span",
      { role: "img", "aria-label": `${verdicts[verdict]} ${verdict}` },
      glyph(verdict),
      verdicts[verdict],
    );
  return h(
    "a.record.traced",
    { href: href("/ledger", { address, kind: "RoundClosed" }) },
    given.map(one),
  );
}

function total({ address }, wei) {
  if (wei === "0") return moneyOrDash(wei);
  return h("a.traced", { href: href("/rewards", { address }) }, money(wei));
}

function list(page, query) {
  const columns = [
    ["Node", (each) => node(each.address), ".bare"],
    ["Role", roleOf, ".bare"],
    ["Hardware", hardware, ".prose"],
    ["Record", record],
    ["Stake", (each) => moneyOrDash(each.stake, each.funds_changed), ".number"],
    ["Locked", (each) => moneyOrDash(each.locked, each.funds_changed), ".number"],
    ["Paid", (each) => total(each, each.paid), ".number"],
    ["Slashed", (each) => h("span.fraud", total(each, each.slashed)), ".number"],
  ];
  return h(
    "article",
    h("header.title", h("h1", "Nodes"), h("p.lede", "Hardware is as each node declares it.")),
    h("div.spread", choices("/nodes", query, "role", ["trainer", "server", "validator"]), legend()),
    page.items.length
      ? table("nodes", columns, page.items)
      : empty(
          "No such node has registered. Start one with ",
          h("code", `tdml-node ${query.role ?? "trainer"}`),
          ".",
        ),
    pager(page, "/nodes", query, ["First", "More"]),
  );
}

function profile({ one, rewards, entries }) {
  const { address, funds_changed: changed } = one;
  const about = [
    hardware(one),
    one.endpoint && theirs(one.endpoint),
    ["registered ", when(one.registered)],
  ];
  const all = (path, label) => h("a", { href: href(path, { address }) }, label);
  return h(
    "article",
    h(
      "header.title",
      h("h1", `${capital(one.role)} ${short(address)}`),
      h("p.lede", h("span.hex.whole", address)),
      h("p.lede", joined(about, " · ")),
    ),
    figures([
      ["Stake", money(one.stake, changed), [money(one.locked, changed), " locked"]],
      ["Paid", total(one, one.paid), [money(one.balance, changed), " to withdraw"]],
      ["Slashed", h("span.fraud", total(one, one.slashed))],
      ["Record", record(one), "before any appeal"],
    ]),
    section("Rewards", all("/rewards", "All rewards"), rewardTable(rewards.items, "node")),
    section("Ledger", all("/ledger", "All entries"), entryTable(entries.items)),
  );
}
