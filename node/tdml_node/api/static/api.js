// Reads the REST API. Paths are relative, so the dashboard also works under a proxy's prefix.

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** What the latest status said of the network. */
export const network = { deployments: [] };

const TIMEOUT_MS = 15_000;

export async function get(path, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  const response = await fetch(`${path}?${query}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.ok) return response.json();
  // What is not JSON comes from a proxy.
  const ours = response.headers.get("content-type") === "application/json";
  if (response.status >= 500 || !ours) throw new Error(`HTTP status ${response.status}`);
  throw new Refusal(response.status, (await response.json()).detail);
}

/** Gives `{refusal}` in place of a refusal, for a page that keeps its controls around it. */
export function orRefusal(request) {
  return request.catch((error) => {
    if (!(error instanceof Refusal)) throw error;
    return { refusal: { status: error.status, message: error.message } };
  });
}
