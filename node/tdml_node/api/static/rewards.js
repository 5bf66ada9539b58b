// What each job owes each address.

import { get } from "./api.js";
import { h } from "./dom.js";
import { choices, empty, glyph, moneyOrDash, node, pager, table } from "./parts.js";

function status(line) {
  if (line.status !== "forfeited") return line.status;
  return h("span.fraud", glyph("fraud"), line.settled ? " forfeited" : " to be forfeited");
}

function slashed(line) {
  const wei = line.settled ? line.slashed : line.bond_at_risk;
  return h("span.fraud", moneyOrDash(wei, line.source), !line.settled && wei !== "0" && " due");
}

export function rewardTable(lines, scope) {
  if (!lines.length) return empty("Nothing has been earned here yet.");
  const columns = [
    scope !== "job" && ["Job", ({ job }) => h("a", { href: `#/jobs/${job}` }, `#${job}`), ".bare"],
    scope !== "node" && ["Node", (line) => node(line.address), ".bare"],
    ["Role", (line) => line.role, ".bare"],
    ["Status", status, ".bare.ends-line"],
    ["Earned", (line) => moneyOrDash(line.earned, line.source), ".number"],
    ["Paid", (line) => moneyOrDash(line.paid, line.source), ".number"],
    lines.some((line) => line.compensation !== "0") && [
      "From bonds",
      (line) => moneyOrDash(line.compensation, line.source),
      ".number",
    ],
    ["Slashed", slashed, ".number"],
  ];
  return table("rewards", columns, lines);
}

export async function load(_, { job, address, status, cursor }) {
  return get("v1/rewards", { job, address, status, cursor, limit: 50 });
}

export function draw(page, query) {
  const only = [
    query.job && ` Job ${query.job} only.`,
    query.address && [" ", node(query.address), " only."],
  ];
  return h(
    "article",
    h(
      "header.title",
      h("h1", "Rewards"),
      h("p.lede", "Wages accrue by round, and are paid when the job settles.", only),
    ),
    choices("/rewards", query, "status", ["accruing", "paid", "forfeited"]),
    rewardTable(page.items),
    pager(page, "/rewards", query, ["Newest", "Older"]),
  );
}
