// The nodes, and one node with its money, price and history.

import { get, network, orRefusal } from "./api.js";
import { choices, elsewhere, searchBox } from "./controls.js";
import { h, joined } from "./dom.js";
import { bytes, capital, count, short } from "./format.js";
import {
  empty,
  facts,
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
import { entryTable } from "./sentences.js";

const MONEY = {
  earned: "paid so far",
  pending: "until the jobs settle",
  withdrawable: "now",
  staked: null,
  slashed: "taken from bonds",
};

export async function load(address, { q, role, cursor }) {
  if (!address) return { page: await get("v1/nodes", { q, role, cursor, limit: 50 }) };
  const one = await orRefusal(get(`v1/nodes/${address}`));
  if (one.refusal) return { ...one, address };
  const rewardsIn = ({ contract }) => get("v1/rewards", { address, contract, limit: 10 });
  const [entries, ...rewards] = await Promise.all([
    get("v1/ledger", { address, limit: 15 }),
    ...network.deployments.map(rewardsIn),
  ]);
  const lines = rewards.flatMap((page) => page.items).sort((a, b) => b.job - a.job);
  return { one, rewards: lines.slice(0, 10), entries };
}

export function draw(data, query) {
  return data.page ? list(data.page, query) : data.one ? profile(data) : stranger(data);
}

function stranger({ refusal, address }) {
  const search = h("a", { href: href("/nodes", { q: address }) }, "Search the nodes for it");
  const links = refusal.status === 404 ? elsewhere({ q: address }) : search;
  return h("div.blank", h("h1", "No such node"), h("p", refusal.message), links);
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

function legend() {
  return h(
    "ul.legend",
    VERDICTS.map((verdict) => h("li", glyph(verdict), verdict)),
  );
}

/** One of the amounts in `MONEY`, with a link to what explains it. */
function amount(one, name, shown = money) {
  const wei = one[name];
  const inRewards = one.address && wei !== "0" && ["earned", "pending", "slashed"].includes(name);
  const figure = inRewards
    ? h("a.traced", { href: href("/rewards", { address: one.address }) }, money(wei))
    : shown(wei, wei !== "0" && one.funds_changed);
  return name === "slashed" && wei !== "0" ? h("span.fraud", figure) : figure;
}

/** Of a node, or of the totals over several. */
function moneyFigures(one) {
  const figure = ([name, note]) => [
    capital(name),
    amount(one, name),
    note ?? [money(one.locked), " locked"],
  ];
  return figures(Object.entries(MONEY).map(figure));
}

function price({ price }) {
  if (!price) return h("span.faint.none", "–");
  const least = price.min_wage !== "0" && h("small", "from ", money(price.min_wage), " a round");
  return [money(price.per_petaflop), least];
}

function list(page, query) {
  const column = (name) => [capital(name), (each) => amount(each, name, moneyOrDash), ".number"];
  const columns = [
    ["Node", (each) => node(each.address), ".bare"],
    ["Role", roleOf, ".bare"],
    ["Hardware", hardware, ".prose"],
    ["Record", record],
    ["Price per petaFLOP", price, ".number"],
    ...Object.keys(MONEY).map(column),
  ];
  const which =
    query.q || query.role ? count(page.count, "matching node") : count(page.count, "node");
  const lede = `Totals of ${which}. Hardware and prices are as each node declares them.`;
  const start = ["Start one with ", h("code", `tdml-node ${query.role ?? "trainer"}`), "."];
  return h(
    "article",
    h("header.title", h("h1", "Nodes"), h("p.lede", lede)),
    h(
      "div.filters",
      searchBox(query),
      choices(query, "role", ["trainer", "server", "validator"]),
      elsewhere(query),
    ),
    moneyFigures(page.totals),
    page.items.length
      ? table("nodes", columns, page.items)
      : empty(query.q ? "No node matches." : ["No such node has registered. ", start]),
    h(
      "div.spread",
      page.items.length > 0 && legend(),
      pager(page, "/nodes", query, ["First", "More"]),
    ),
  );
}

function offer(one) {
  const { price } = one;
  const answer = (yes) => (yes ? "yes" : "no");
  const prices = price && [
    ["Price per petaFLOP", money(price.per_petaflop)],
    ["Per ether spent on gas", money(price.per_ether)],
    ["Least wage per round", money(price.min_wage)],
    ["Comes down to a job's budget", answer(price.any_budget)],
  ];
  return facts([
    ...(prices ?? [["Price", "none named"]]),
    ["Portable arithmetic", answer(one.portable)],
    ["Services", answer(one.serves)],
  ]);
}

function profile({ one, rewards, entries }) {
  const { address } = one;
  const about = [
    hardware(one),
    one.endpoint && theirs(one.endpoint),
    one.role === "validator" && !one.admitted && "not admitted",
    ["registered ", when(one.registered)],
  ];
  const all = (path, label) => h("a", { href: href(path, { address }) }, label);
  const given = VERDICTS.filter((verdict) => one.verdicts[verdict]);
  const verdicts = given.map((verdict) => [
    capital(verdict),
    [glyph(verdict), " ", one.verdicts[verdict]],
  ]);
  return h(
    "article",
    { key: address },
    h(
      "header.title",
      h("h1", `${capital(one.role)} ${short(address)}`),
      h("p.lede", h("span.hex.whole", address)),
      h("p.lede", joined(about, " · ")),
    ),
    moneyFigures(one),
    h(
      "div.halves",
      section("Offer", "as the node declares it", offer(one)),
      section("Verdicts", "before any appeal", given.length ? facts(verdicts) : empty("None yet.")),
    ),
    section("Rewards", all("/rewards", "All rewards"), rewardTable(rewards, "node")),
    section("Ledger", all("/ledger", "All entries"), entryTable(entries.items)),
  );
}
