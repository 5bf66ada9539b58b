// What a job's parties have said and disputed: announcements, dismissals, appeals, a takeover.

import { h, joined } from "./dom.js";
import { clock } from "./format.js";
import { account, money, node, section, table, theirs, when } from "./parts.js";

export const RULINGS = {
  upheld: "upheld: the validator was right",
  restored: "restored: the validator did not prove its case",
  overturned: "overturned: the validator was shown wrong",
  dismissed: "dismissed: the panel could not tell",
};

export const quote = (text) => h("q", theirs(text));

/** Why the job is not at work, and what is not known of it, if either needs saying. */
export function callouts(job) {
  const said = job.waiting;
  const words = job.end_note && [" The validator says: ", quote(job.end_note)];
  const lines = [
    (job.state_note || words) && [job.state_note, words],
    said && ["Waiting. ", account(said.address), " says: ", quote(said.text)],
    job.mode_note && theirs(job.mode_note),
  ];
  return lines.map((line) => line && h("p.callout", line));
}

function appealLines({ words }, appeal) {
  const seat =
    appeal.subject === appeal.appellant
      ? "its verdict"
      : appeal.subject && ["the verdict on ", node(appeal.subject)];
  const votes = Object.entries(appeal.votes).map(([voter, vote]) => [node(voter), ` ${vote}`]);
  const tally = votes.length > 0 && [" Votes: ", joined(votes, ", "), "."];
  const hearing = appeal.panel.length
    ? ` The panel has until ${clock(appeal.deadline)}.`
    : " A panel is to be drawn.";
  const filed = [
    account(appeal.appellant),
    appeal.round
      ? [
          ` ${appeal.resolved ? "disputed" : "disputes"} `,
          seat ?? "the result",
          ` in ${words.round} ${appeal.round}.`,
        ]
      : ` ${appeal.resolved ? "demanded" : "demands"} the model.`,
    !appeal.resolved && [hearing, tally],
  ];
  const restored = BigInt(appeal.wage_restored) > 0n && [
    " Wage of ",
    money(appeal.wage_restored),
    " restored.",
  ];
  const ruled = [`Appeal ${appeal.id} ${RULINGS[appeal.ruling]}.`, restored, tally];
  return [
    { source: appeal.filed, kind: `Appeal ${appeal.id}`, text: filed },
    ...(appeal.resolved ? [{ source: appeal.resolved, kind: "Ruling", text: ruled }] : []),
  ];
}

function takeover({ taken_over: source, terms }) {
  const text = [
    node(terms.standby),
    ", the standby, took the job over from ",
    node(terms.validator),
  ];
  return { source, kind: "Takeover", text };
}

export function notices(job) {
  const lines = [
    ...job.announcements.map(({ address, text, source }) => ({
      source,
      kind: "Announcement",
      text: [account(address), " says: ", quote(text)],
    })),
    ...job.dismissals.map(({ address, text, source }) => ({
      source,
      address,
      kind: "Dismissal",
      text: [node(address), " lost its seat: ", quote(text)],
    })),
    ...job.appeals.flatMap((appeal) => appealLines(job, appeal)),
    ...(job.taken_over ? [takeover(job)] : []),
  ];
  if (!lines.length) return null;
  const columns = [
    ["Time", (line) => when(line.source), ".time.bare"],
    ["Kind", (line) => line.kind, ".kind.bare"],
    ["What", (line) => line.text, ".prose"],
  ];
  lines.sort((a, b) => b.source.block - a.source.block);
  const keyOf = (line) => `${line.source.transaction} ${line.kind} ${line.address}`;
  return section("Notices", null, h("div.capped", table("notices", columns, lines, keyOf)));
}
