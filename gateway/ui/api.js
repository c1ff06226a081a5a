// Calls the gateway with the key of this tab.

const GET_TIMEOUT_MS = 10_000;

let session = new AbortController();

export const hasKey = () => Boolean(sessionStorage.getItem("key"));

// Changing the key cancels the calls that were made with the old one.
export function setKey(key) {
  session.abort();
  session = new AbortController();
  if (key) sessionStorage.setItem("key", key);
  else sessionStorage.removeItem("key");
}

export const wasCancelled = (error) => error.name === "AbortError";

// Returns a successful reply, or throws an error whose message is fit to show.
export async function request(method, path, { body, signal } = {}) {
  const headers = { "content-type": "application/json" };
  if (hasKey()) headers.authorization = `Bearer ${sessionStorage.getItem("key")}`;
  const signals = [session.signal];
  if (signal) signals.push(signal);
  if (method === "GET") signals.push(AbortSignal.timeout(GET_TIMEOUT_MS));
  let reply;
  try {
    reply = await fetch(path, { method, headers, body: JSON.stringify(body), signal: AbortSignal.any(signals) });
  } catch (error) {
    throw wasCancelled(error) ? error : new Error("The gateway does not answer.");
  }
  if (reply.ok) return reply;
  const message = (await jsonOf(reply)).error?.message;
  if (!message) throw foreignReply(reply);
  throw Object.assign(new Error(message), { isRefusedKey: [401, 403].includes(reply.status) });
}

export async function call(method, path) {
  return jsonOf(await request(method, path));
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
