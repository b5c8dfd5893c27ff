// Calls the API. The token lives in this tab alone, and is never a cookie: cookies ignore ports,
// and a sandbox's pages could set them for a parent domain.

export const session = {
  get token() {
    return sessionStorage.getItem("token");
  },
  set token(value) {
    value ? sessionStorage.setItem("token", value) : sessionStorage.removeItem("token");
  },
  /** The answer of `/v1/me`. */
  me: null,
  /** The pods that the last list lacked. */
  unanswered: null,
};

export async function request(path, { method = "GET", body, signal } = {}) {
  const headers = { authorization: `Bearer ${session.token}` };
  if (body) headers["content-type"] = "application/json";
  const options = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
  const response = await fetch(`/v1${path}`, options).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const { status } = response;
  throw Object.assign(new Error(error?.message ?? `The server answered ${status}.`), { status });
}

export async function get(path, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  const response = await request(given.size ? `${path}?${given}` : path);
  if (!path.includes("/", 1)) session.unanswered = response.headers.get("bulkhead-unanswered");
  return response.json();
}

export const post = (path, body) => request(path, { method: "POST", body });

/** For `catch`: what is missing, paused or not granted is `null`. */
export function optional(error) {
  if ([403, 404, 409].includes(error.status)) return null;
  throw error;
}

export const at = (id) => `/sandboxes/${encodeURIComponent(id)}`;
