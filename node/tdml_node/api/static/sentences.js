// Each event of the contracts in words, and a table of them.

import { h, joined } from "./dom.js";
import { capital, count, decimal, short, sum } from "./format.js";
import { quote, RULINGS } from "./notices.js";
import { account, empty, jobLink, money, node, table, traced, VERDICTS, when } from "./parts.js";

const nodes = (addresses) => joined(addresses.map(node), ", ");
const digest = (hex) => h("span.hex", { title: hex }, short(hex));

function closed({ outcome, judgements, credit }, round, words) {
  const counts = VERDICTS.map((verdict) => {
    const given = judgements.filter((each) => each.verdict === verdict).length;
    return given && `${given} ${verdict}`;
  });
  const loss = outcome.loss === null || !words.trains ? "" : ` at loss ${decimal(outcome.loss)}`;
  return [
    `${capital(round)} ${outcome.advance ? `closed${loss}` : "failed"}: `,
    joined(counts, ", "),
    outcome.forger && [
      `. The model goes back to the start of round ${outcome.forged_round}, forged by `,
      node(outcome.forger),
      ", whose bond pays ",
      money(credit),
    ],
  ];
}

function settled({ payouts, refund }) {
  const lost = payouts.filter((line) => BigInt(line.slashed)).map((line) => line.account);
  return [
    money(sum(payouts.map((line) => line.amount))),
    " paid, ",
    money(refund),
    " refunded",
    lost.length > 0 && ["; slashed ", nodes(lost)],
  ];
}

/** Each takes the event's fields, its round by name, and the words of its job's mode. */
const SENTENCES = {
  Registered: (e) => [node(e.node), ` registered as a ${e.role}`],
  Admitted: (e) => [account(e.node), " may now validate"],
  FundsChanged: (e) => [
    account(e.node),
    " has ",
    money(e.stake),
    " staked, ",
    money(e.locked),
    " locked, ",
    money(e.balance),
    " withdrawable",
  ],
  Withdrawn: (e) => [account(e.node), " withdrew ", money(e.amount), " to ", account(e.to)],
  Burnt: (e) => [money(e.amount), " burnt"],
  JobPosted: (e, _, words) => [
    account(e.client),
    ` posted ${count(e.terms.rounds, words.round)} for `,
    money(e.budget),
  ],
  JobAccepted: () => "The validator accepted the job",
  WagePaid: (e, round) => [
    node(e.seat),
    " earned ",
    money(e.wage),
    ` for ${round}, which was never closed`,
  ],
  JobEnded: (e) => [`The job ended: ${e.reason.replaceAll("-", " ")} `, e.note && quote(e.note)],
  JobSettled: settled,
  Applied: (e) => [node(e.node), ` applied as a ${e.role}`, e.ask && [", asking ", money(e.ask)]],
  ApplicationWithdrawn: (e) => [node(e.node), " withdrew its application"],
  ServersHired: (e) => ["Hired ", nodes(e.hires.map((hire) => hire.server))],
  TrainersRequested: (e, _, words) => `Server ${e.pipeline} asked for ${words.trainer}s`,
  Staffed: ({ line_up }, _, words) => [
    `${capital(words.pipeline)} ${line_up.pipeline} is ${words.pipeline === words.trainer ? "" : "staffed by "}`,
    nodes(line_up.trainers),
  ],
  Dismissed: (e) => ["Dismissed ", nodes(e.nodes), ": ", quote(e.reason)],
  Announced: (e) => [account(e.author), " says: ", quote(e.text)],
  RoundOpened: (e, round, words) =>
    `${capital(round)}${e.attempt > 1 ? `, attempt ${e.attempt},` : ""} opened with ${count(e.pipelines.length, words.pipeline)}`,
  Committed: (e, round, words) => [
    node(e.seat),
    " committed to ",
    words.update ? [`${words.update} `, digest(e.signed.update), " in "] : "serving in ",
    round,
  ],
  Equivocated: (e, round) => [node(e.seat), ` signed a second commitment in ${round}`],
  Delivered: (e, round, words) => [
    node(e.server),
    ` delivered its ${words.pipeline}'s commitments in ${round}`,
  ],
  RoundSealed: (_, round) => `${capital(round)} takes no more commitments`,
  Challenged: (e, round) => [node(e.seat), ` must show its work in ${round}`],
  Answered: (e) => [node(e.seat), " answered its challenge with ", digest(e.digest)],
  RoundClosed: closed,
  AppealFiled: (e, round) => [
    account(e.appellant),
    ` filed appeal ${e.appeal}, ${e.round ? `on ${round}` : "for the model"}`,
  ],
  Voted: (e) => [node(e.voter), ` voted ${e.ruling} on appeal ${e.appeal}`],
  AppealResolved: (e) => `Appeal ${e.appeal} ${RULINGS[e.ruling]}`,
  Authorized: (e) => [
    account(e.node),
    e.allowed ? " lets " : " no longer lets ",
    account(e.jobs),
    " lock its stake",
  ],
  Revoked: (e) => [account(e.node), " may no longer validate"],
  Volunteered: (e) => [
    node(e.node),
    e.pools.length ? " can be drawn for panels" : " left the panels",
  ],
  Bonded: (e) => [node(e.validator), " put up its bond"],
  ValidatorQueried: (e) =>
    e.deadline ? "The standby asked the validator for a sign of life" : "The validator answered",
  TakenOver: () => "The standby took the job over",
  JobStopping: (e, _, words) => [
    `The job is ${e.reason}, and ends with this ${words.round} `,
    e.note && quote(e.note),
  ],
  AttemptDropped: (e, round) => [
    `${capital(round)} was given up, and the validator's bond paid its seats `,
    money(sum(e.amounts)),
  ],
  QuorumReached: (e, round, words) =>
    `${capital(round)} has its quorum, and goes on without ${count(e.latecomers.length, words.pipeline)}`,
  LateWorkSealed: (e, round, words) =>
    `${capital(words.pipeline)} ${e.pipeline}'s late work on ${round} takes no more commitments`,
  LateWorkClosed: (e, round) => [
    `Late work on ${round} was judged, and paid `,
    money(sum(e.wages)),
  ],
  LateWorkDropped: (e, round) => [
    `Late work on ${round} was never judged, and the validator's bond paid its seats `,
    money(sum(e.amounts)),
  ],
  JobFinishing: () => "The job has had its last round, and ends with the last of its late work",
  Resigned: (e, _, words) => [
    node(e.seat),
    e.at_close ? ` resigns after this ${words.round}` : " resigned",
  ],
  BondReleased: (e) => [node(e.seat), " has its bond back"],
  DeadlineExtended: (_, round) => `The validator takes more time to judge ${round}`,
  PanelConvened: (e) =>
    e.deadline
      ? [`Appeal ${e.appeal} is heard by `, nodes(e.panel)]
      : `Appeal ${e.appeal} needs another panel`,
  VoteCommitted: (e) => [node(e.voter), ` cast a secret vote on appeal ${e.appeal}`],
  PanelPaid: (e) => [
    `The panel's ${count(e.members.length, "member")} earned `,
    money(e.fee),
    " each",
  ],
};

export const KINDS = Object.keys(SENTENCES).toSorted();

export function entryTable(entries, scope) {
  if (!entries.length) return empty("No entries match.");
  const job = ({ job, contract }) => job && jobLink(job, contract);
  const sentence = ({ id, kind, details, round, words }) => [
    SENTENCES[kind](details, `${words?.round} ${round}`, words),
    scope === "transaction" &&
      h(
        "details",
        { "data-key": id },
        h("summary", "Fields"),
        h("pre", JSON.stringify(details, null, 2)),
      ),
  ];
  const transaction = ({ source }) => traced(source, h("span.hex", short(source.transaction)));
  const columns = [
    ["Time", (entry) => when(entry.source), ".time.bare"],
    ["Event", (entry) => entry.kind, ".kind.bare"],
    scope !== "job" && ["Job", job, ".bare"],
    ["What", sentence, ".prose"],
    ["Block", (entry) => entry.source.block, ".number.minor"],
    ["Transaction", transaction, ".number.minor"],
  ];
  return table("entries", columns, entries);
}
