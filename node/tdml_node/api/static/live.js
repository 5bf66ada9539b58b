// Learns of changes from the event stream, or by polling while that is silent.
//
// A paused server keeps its connections open, and a proxy may hold a stream back, so the absence
// of an error says nothing. Only a recent message shows that the API is there.

const SILENCE_MS = 9000; // The stream has a message every four seconds.
const ANSWER_MS = 4000;
const CHECK_MS = 1000;
const REOPEN_MS = 3000;

/**
 * `onStatus` gets the API's status: null if the API is lost, and undefined while nobody is looking.
 * `onChange` is called when the figures may have changed.
 */
export function follow(onStatus, onChange) {
  let [stream, status, openedAt, heardAt, polling] = [null, null, 0, 0, false];

  function told(news, changed) {
    changed ||= news?.health !== status?.health || news?.block !== status?.block;
    onStatus((status = news));
    if (changed && status) onChange();
  }

  function close() {
    stream?.close();
    [stream, heardAt] = [null, 0];
  }

  function open() {
    close();
    [stream, openedAt] = [new EventSource("v1/stream"), Date.now()];
    const on = (name, statusIn) =>
      stream.addEventListener(name, ({ data }) => {
        const changed = name !== "status" || !heardAt;
        heardAt = Date.now();
        told(statusIn(JSON.parse(data)), changed);
      });
    on("status", (news) => news);
    on("reset", (news) => news);
    on(
      "entry",
      ({ source }) => status && { ...status, block: Math.max(status.block, source.block) },
    );
    // A browser gives up on a stream that a proxy answers with an error, so this does the retrying.
    stream.addEventListener("error", () => {
      close();
      check();
    });
  }

  async function poll() {
    const began = Date.now();
    polling = true;
    const news = await fetch("healthz", { signal: AbortSignal.timeout(ANSWER_MS) })
      .then((response) => response.json())
      .catch(() => null);
    polling = false;
    if (heardAt < began) told(news?.health ? news : null, true);
  }

  function check() {
    if (document.hidden || Date.now() - heardAt < SILENCE_MS) return;
    if (Date.now() - openedAt > (stream ? SILENCE_MS : REOPEN_MS)) open();
    if (!polling) poll();
  }

  document.addEventListener("visibilitychange", () => {
    // A browser allows six connections to one server, and hidden tabs must not hold them all.
    close();
    openedAt = 0;
    onStatus(undefined);
    check();
  });
  setInterval(check, CHECK_MS);
  if (document.hidden) poll();
  else open();
}
