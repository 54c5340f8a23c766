// Requests to the gateway. The key lives in this tab's sessionStorage and travels in a header.

import { noteGatewayTime } from "./format.js";
import { isAdmin } from "./key.js";

/** Relative, so that the gateway may sit under a path of a load balancer. */
const ROOT = new URL("../../", import.meta.url);
const KEY_ITEM = "postern.key";
const MAX_PAGES = 20;

/** Says `refused` when the key no longer works, and `reachable` or `unreachable`. */
export const gateway = new EventTarget();

export class ApiError extends Error {
  /** @param {number} status 0 if there was no reply. @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function storedKey() {
  return sessionStorage.getItem(KEY_ITEM);
}

/** @param {string | null} key */
export function storeKey(key) {
  if (key === null) sessionStorage.removeItem(KEY_ITEM);
  else sessionStorage.setItem(KEY_ITEM, key);
}

/**
 * A template tag that escapes each value.
 * @param {TemplateStringsArray} parts
 * @param {...(string | number)} values
 */
export function path(parts, ...values) {
  return String.raw({ raw: parts }, ...values.map(encodeURIComponent));
}

/**
 * @param {string} method
 * @param {string} route Without a leading slash.
 * @param {{json?: unknown, yaml?: string, signal?: AbortSignal, key?: string}} options
 */
export async function request(method, route, { json, yaml, signal, key } = {}) {
  const headers = new Headers({ "X-API-Key": key ?? storedKey() ?? "" });
  const body = yaml ?? JSON.stringify(json);
  if (body !== undefined) headers.set("Content-Type", yaml === undefined ? "application/json" : "application/yaml");
  /** @type {RequestInit} */
  const init = { method, headers, body, signal, credentials: "omit", cache: "no-store", redirect: "error" };
  const response = await fetch(new URL(route, ROOT), init).catch(() => {
    signal?.throwIfAborted();
    gateway.dispatchEvent(new Event("unreachable"));
    throw new ApiError(0, "The gateway does not answer.");
  });
  gateway.dispatchEvent(new Event("reachable"));
  noteGatewayTime(response.headers.get("Date"));
  if (response.ok) return response;
  if (response.status === 401 && key === undefined) gateway.dispatchEvent(new Event("refused"));
  const failure = await response.json().catch(() => null);
  throw new ApiError(response.status, String(failure?.message ?? `The gateway answered ${response.status}.`));
}

/** @param {string} route @param {AbortSignal} [signal] @returns {Promise<any>} */
export async function get(route, signal) {
  return (await request("GET", route, { signal })).json();
}

/** @param {string} route @param {unknown} [json] @param {AbortSignal} [signal] @returns {Promise<any>} */
export async function post(route, json = {}, signal) {
  const response = await request("POST", route, { json, signal });
  return response.status === 204 ? null : response.json();
}

/**
 * The sandboxes that the key can see, which for an admin are every owner's, newest first.
 * @param {AbortSignal} [signal]
 */
export async function listSandboxes(signal) {
  /** @type {import("./types.js").Sandbox[]} */
  const sandboxes = [];
  /** @type {string | null} */
  let next = null;
  for (let page = 0; page < MAX_PAGES; page++) {
    const query = new URLSearchParams(isAdmin() ? { owner: "*" } : {});
    if (next !== null) query.set("nextToken", next);
    const response = await request("GET", `v2/sandboxes?${query}`, { signal });
    sandboxes.push(...(await response.json()));
    next = response.headers.get("X-Next-Token");
    if (next === null) break;
  }
  return { sandboxes, complete: next === null };
}

/**
 * The objects of a JSON Lines reply, in the batches in which they arrive.
 * @param {Response} response
 * @returns {AsyncGenerator<any[]>}
 */
export async function* batchesOf(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let piece = await reader?.read(); piece && !piece.done; piece = await reader?.read()) {
    const lines = (partial + piece.value).split("\n");
    partial = lines.pop() ?? "";
    yield lines.filter(Boolean).map((line) => JSON.parse(line));
  }
}

/** A browser sets no headers on a WebSocket, so the key goes as a subprotocol. @param {string} route */
export function openSocket(route) {
  const url = new URL(route, ROOT);
  url.protocol = url.protocol.replace("http", "ws");
  return new WebSocket(url, ["postern", `key.${storedKey()}`]);
}
