// Which of a job's attempts are shown. The address says: a `page`, or a `round` to be found.

import { get } from "./api.js";
import { h } from "./dom.js";
import { deploymentOf, href } from "./parts.js";

export const PAGE_SIZE = 20;

const NO_CHOICE = { page: null, round: null, attempt: null, seat: null };

const counted = (text) => (/^[1-9]\d{0,8}$/.test(text ?? "") ? Number(text) : null);

export function attemptName({ words }, { round, attempt }) {
  return `${words.round} ${round}${attempt > 1 ? `, attempt ${attempt}` : ""}`;
}

/** Pages count from the first attempt, so a link to one holds while the job goes on. */
export async function loadAttempts(job, query) {
  const rounds = (only) => get(`v1/jobs/${job.id}/rounds`, { ...only, contract: query.contract });
  const latest = Math.max(0, job.attempts - PAGE_SIZE);
  let page = counted(query.page);
  if (!page && latest && counted(query.round)) {
    const { items } = await rounds({ round: query.round });
    const wanted = items.find((each) => each.attempt === counted(query.attempt)) ?? items[0];
    if (wanted?.offset < latest) page = Math.floor(wanted.offset / PAGE_SIZE) + 1;
  }
  const paged = page && (page - 1) * PAGE_SIZE < job.attempts;
  const offset = paged ? (page - 1) * PAGE_SIZE : latest;
  const { items } = await rounds({ offset, limit: PAGE_SIZE });
  return { attempts: items, offset, page: paged ? page : null };
}

export function attemptHref(job, query, choice) {
  return href(`/jobs/${job.id}`, {
    ...query,
    ...deploymentOf(job.contract),
    ...NO_CHOICE,
    ...choice,
  });
}

/** Opens the page that has the attempt, and chooses the seat's verdict in it. */
export function attemptLink(job, query, choice) {
  const reveal = ({ ctrlKey, metaKey, shiftKey }) => {
    if (ctrlKey || metaKey || shiftKey) return;
    document.querySelector(".inspector")?.focus({ preventScroll: true });
    document.querySelector('section[aria-label="Verdicts"]').scrollIntoView();
  };
  return h("a", { href: attemptHref(job, query, choice), click: reveal }, attemptName(job, choice));
}

export function attemptPager(job, { attempts, offset, page }, query) {
  if (job.attempts <= PAGE_SIZE || !attempts.length) return null;
  const plural = `${job.words.round}s`;
  const link = (to, label) =>
    h("a", { key: label, href: attemptHref(job, query, { page: to }) }, `${label} ${plural}`);
  return h(
    "nav.pager",
    { "aria-label": `Pages of ${plural}` },
    offset > PAGE_SIZE && link(1, "First"),
    offset > 0 && link(Math.ceil(offset / PAGE_SIZE), "Earlier"),
    page && offset + 2 * PAGE_SIZE < job.attempts && link(page + 1, "Later"),
    page && link(null, "Latest"),
  );
}
