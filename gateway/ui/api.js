// Calls the gateway with the API key that was entered in this browser tab.

const TIMEOUT_MS = 20_000;

let calls = new AbortController();

export const session = {
  // The reply of /v1/me, with the key's name and role. It is null until the user has signed in.
  key: null,
  get isAdmin() {
    return this.key?.role === "admin";
  },
};

export const currentKey = () => sessionStorage.getItem("key");

// Changing the key cancels the calls that were made with the old one.
export function setKey(key) {
  calls.abort();
  calls = new AbortController();
  session.key = null;
  if (key) sessionStorage.setItem("key", key);
  else sessionStorage.removeItem("key");
}

export const wasCancelled = (error) => error.name === "AbortError";

// Returns a successful reply, or throws an error whose message is fit to show.
export async function request(method, path, { body, signal }) {
  const headers = { "content-type": "application/json" };
  if (currentKey()) headers.authorization = `Bearer ${currentKey()}`;
  let reply;
  try {
    reply = await fetch(path, { method, headers, body: JSON.stringify(body), signal: AbortSignal.any([calls.signal, signal]) });
  } catch (error) {
    throw wasCancelled(error) ? error : new Error("The gateway does not answer.");
  }
  if (reply.ok) return reply;
  const message = (await jsonOf(reply)).error?.message;
  if (!message) throw foreignReply(reply);
  throw Object.assign(new Error(message), { isRefusedKey: [401, 403].includes(reply.status) });
}

export async function call(method, path, body) {
  return jsonOf(await request(method, path, { body, signal: AbortSignal.timeout(TIMEOUT_MS) }));
}

async function jsonOf(reply) {
  try {
    return await reply.json();
  } catch (error) {
    if (wasCancelled(error)) throw error;
    throw error instanceof SyntaxError ? foreignReply(reply) : new Error("The gateway's reply broke off.");
  }
}

function foreignReply(reply) {
  return new Error(`The gateway does not answer. A proxy in front of it replied with status ${reply.status}.`);
}
