// Requests to the gateway. The key lives in this tab's sessionStorage and travels in a header.

import { noteGatewayTime } from "./format.js";
import { isAdmin } from "./key.js";

/** Relative, so that the gateway may sit under a path of a load balancer. */
const ROOT = new URL("../../", import.meta.url);
const KEY_ITEM = "postern.key";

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
    const doubt = method === "GET" ? "" : " It may have got the request, and acted on it.";
    throw new ApiError(0, `The gateway does not answer.${doubt}`);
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

/** With a query of those values that are given. @param {string} route @param {Record<string, unknown>} values */
export function withQuery(route, values) {
  const given = Object.entries(values).filter(([, value]) => value !== undefined && value !== null && value !== "");
  return `${route}?${new URLSearchParams(given.map(([name, value]) => [name, String(value)]))}`;
}

/** For an admin, of every owner. @param {string} route @param {AbortSignal} [signal] */
export function getAll(route, signal) {
  return get(withQuery(route, { owner: isAdmin() ? "*" : null }), signal);
}

/**
 * Among the sandboxes that the key can see, which for an admin are every owner's.
 * @param {{search?: string, phase?: string, policy?: string, limit?: number}} filter
 * @param {AbortSignal} [signal]
 * @returns {Promise<import("./types.js").Overview>}
 */
export function findSandboxes(filter, signal) {
  return get(withQuery("sandbox-overview", filter), signal);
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
