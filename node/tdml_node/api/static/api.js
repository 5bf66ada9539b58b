// Reads the REST API. Paths are relative, so the dashboard also works under a proxy's prefix.

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** What the latest status said of the network. */
export const network = { deployments: [] };

const TIMEOUT_MS = 20_000;

export async function get(path, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  const response = await fetch(`${path}?${query}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.ok) return response.json();
  if (response.status >= 500) throw new Error(`HTTP status ${response.status}`);
  throw new Refusal(response.status, (await response.json()).detail);
}
