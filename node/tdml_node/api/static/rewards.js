// What each job owes each address.

import { get, network, orRefusal } from "./api.js";
import { chips, deploymentMenu, elsewhere, menu, searchBox } from "./controls.js";
import { h } from "./dom.js";
import { capital, sum } from "./format.js";
import { empty, glyph, jobLink, money, moneyOrDash, node, pager, table } from "./parts.js";

const STATUSES = { accruing: "pending", paid: "earned", forfeited: "forfeited" };

function status(line) {
  if (line.status !== "forfeited") return STATUSES[line.status];
  const lost = line.earned !== "0" && [money(line.earned, line.source), " "];
  const words = line.settled ? "forfeited" : "to be forfeited";
  return h("span.fraud", glyph("fraud"), " ", lost, words);
}

function earned({ paid, compensation, source }) {
  const fromBonds = compensation !== "0" && h("small", money(compensation), " from bonds");
  return [moneyOrDash(sum([paid, compensation]), source), fromBonds];
}

function slashed({ slashed, bond_at_risk: atRisk, source }) {
  if (atRisk === "0") return h("span.fraud", moneyOrDash(slashed, source));
  const due = [money(atRisk, source), " due"];
  return h("span.fraud", slashed === "0" ? due : [money(slashed, source), h("small", due)]);
}

export function rewardTable(lines, scope, otherwise = "Nothing has been earned here yet.") {
  if (!lines.length) return empty(otherwise);
  const columns = [
    scope !== "job" && ["Job", (line) => jobLink(line.job, line.contract), ".bare"],
    scope !== "node" && ["Node", (line) => node(line.address), ".bare"],
    ["Role", (line) => line.role, ".bare"],
    ["Status", status, ".bare.ends-line"],
    ["Earned", earned, ".number"],
    ["Pending", (line) => moneyOrDash(line.pending, line.source), ".number"],
    ["Slashed", slashed, ".number"],
  ];
  return table("rewards", columns, lines, (line) => `${line.contract}/${line.job}/${line.address}`);
}

export function load(_, { q, job, address, status, contract, cursor }) {
  return orRefusal(get("v1/rewards", { q, job, address, status, contract, cursor, limit: 50 }));
}

export function draw(page, query) {
  const statuses = Object.entries(STATUSES).map(([value, word]) => [value, capital(word)]);
  const filtered = Object.keys(query).length > 0;
  const lede = "Wages are pending from the close of a round, and earned once the job settles.";
  return h(
    "article",
    h("header.title", h("h1", "Rewards"), h("p.lede", lede)),
    h(
      "div.filters",
      searchBox(query),
      menu(query, "status", "Status", [["", "Any status"], ...statuses]),
      deploymentMenu(query, network.deployments),
      chips(query, ["job", "address"]),
      elsewhere(query),
    ),
    page.refusal
      ? empty(page.refusal.message)
      : rewardTable(page.items, null, filtered ? "No rewards match." : undefined),
    pager(page, "/rewards", query, ["Newest", "Older"]),
  );
}
