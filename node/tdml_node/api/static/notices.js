// What a job's parties have said and disputed: announcements, dismissals and appeals.

import { h, joined } from "./dom.js";
import { clock } from "./format.js";
import { account, money, node, section, table, theirs, when } from "./parts.js";

const RULINGS = {
  upheld: "upheld: the validator was right",
  restored: "restored: the validator did not prove its case",
  overturned: "overturned: the validator was shown wrong",
  dismissed: "dismissed: the panel could not tell",
};

export const quote = (text) => h("q", theirs(text));

/** Why the job is not training, if that needs saying. */
export function waiting(job) {
  const said = job.waiting;
  if (job.end_note) return h("p.callout", "The validator ended this job: ", quote(job.end_note));
  if (job.status === "posted") return h("p.callout", "Waiting for the validator to accept.");
  if (!said) return null;
  return h("p.callout", "Waiting. ", account(said.address), " says: ", quote(said.text));
}

function appealLines(appeal) {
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
      ? [" disputes ", seat ?? "the aggregate", ` in round ${appeal.round}.`]
      : " demands the model.",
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

export function notices(job) {
  const lines = [
    ...job.announcements.map(({ address, text, source }) => ({
      source,
      kind: "Announcement",
      text: [account(address), " says: ", quote(text)],
    })),
    ...job.dismissals.map(({ address, text, source }) => ({
      source,
      kind: "Dismissal",
      text: [node(address), " lost its seat: ", quote(text)],
    })),
    ...job.appeals.flatMap(appealLines),
  ];
  if (!lines.length) return null;
  const columns = [
    ["Time", (line) => when(line.source), ".time.bare"],
    ["Kind", (line) => line.kind, ".kind.bare"],
    ["What", (line) => line.text, ".prose"],
  ];
  lines.sort((a, b) => b.source.block - a.source.block);
  return section("Notices", null, h("div.capped", table(`notices ${job.id}`, columns, lines)));
}
