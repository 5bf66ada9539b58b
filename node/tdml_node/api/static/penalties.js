// The top of a job's page: whose bond pays, why, and the ruling that stands.

import { attemptLink } from "./attempts.js";
import { h, joined } from "./dom.js";
import { capital, short } from "./format.js";
import { glyph, money, node, traced } from "./parts.js";

const transaction = (label, source) =>
  source && [`${label} `, traced(source, h("span.hex", short(source.transaction)))];

function card(key, mark, title, text, sources) {
  const body = [h("p", title), h("p", text), h("p.faint", joined(sources, " · "))];
  return h(`li.${mark}-card`, { key }, glyph(mark), h("div", body));
}

function penalty(job, query, each) {
  const { address, round, attempt, appeal, stands } = each;
  const open = each.kind === "damages" || each.standing === "pending";
  const seat = each.role === "validator" ? appeal?.subject : address;
  const place = round && attemptLink(job, query, { round, attempt, seat });
  const title = [
    h("strong", `${capital(each.title)}: `),
    `${each.role} `,
    node(address),
    stands && [", ", money(each.amount)],
  ];
  const text = stands
    ? [place ? ["In ", place, `: ${each.cause}`] : capital(each.cause), `. ${each.ruling}`]
    : [`${each.ruling} The verdict was given in `, place, "."];
  const ruled = appeal?.resolved?.transaction === each.source.transaction;
  const sources = [
    !ruled && transaction(each.kind === "damages" ? "Transaction" : "Verdict in", each.source),
    appeal &&
      transaction(appeal.resolved ? "Ruling in" : "Appeal in", appeal.resolved ?? appeal.filed),
    stands && each.kind === "conviction" && transaction("Bond taken in", job.settled),
  ];
  return card(address, !stands ? "cleared" : open ? "unverified" : "fraud", title, text, sources);
}

function rollback(job, query, { first_round: first, last_round: last, ...each }) {
  const undone = first === last ? `round ${first} was` : `rounds ${first} to ${last} were`;
  const text = [
    each.payer === each.forger ? "The forged work of " : "The work of ",
    node(each.forger),
    " in ",
    attemptLink(job, query, { round: first, seat: each.forger }),
    " was taken out of the model. The bond of ",
    node(each.payer),
    job.settled ? " paid " : " pays ",
    money(each.credit),
    " for what was undone, and the budget any rest.",
  ];
  const title = [h("strong", "Rolled back: "), `${undone} undone`];
  const sources = [transaction("Transaction", each.source)];
  return card(each.source.transaction, "unjudged", title, text, sources);
}

export function penalties(job, query) {
  const cards = [
    ...job.penalties.map((each) => penalty(job, query, each)),
    ...job.rollbacks.map((each) => rollback(job, query, each)),
  ];
  return cards.length > 0 && h("ul.penalties", { "aria-label": "Penalties" }, cards);
}
