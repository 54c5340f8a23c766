// The gateway keeps a policy as JSON. People edit it as YAML.

/** @typedef {import("../lib/types.js").PolicyDocument} PolicyDocument */

/** The order in which the manual writes keys. Others follow. */
const ORDER = ["default", "mode", "name", "host", "secret", "as", "methods", "paths", "allow", "ask", "deny", "credentials", "limits", "tests"];
const MAX_FLOW = 72;

/** @param {PolicyDocument} policy */
export function toYaml(policy) {
  const stated = { ...policy, version: undefined };
  const sections = entriesOf(stated).map(([key, value]) => {
    if (typeof value !== "object" || value === null) return [`${key}: ${flow(value)}`];
    return [`${key}:`, ...indented(block(value))];
  });
  return `${(sections.length > 0 ? sections.flat() : ["default: deny"]).join("\n")}\n`;
}

/** @param {object} value @returns {string[]} */
function block(value) {
  if (Array.isArray(value)) {
    return value.flatMap((item) => {
      const [first, ...rest] = fits(item) ? [flow(item)] : block(item);
      return [`- ${first}`, ...indented(rest)];
    });
  }
  return entriesOf(value).flatMap(([key, item]) =>
    fits(item) ? [`${scalar(key)}: ${flow(item)}`] : [`${scalar(key)}:`, ...indented(block(item))],
  );
}

/** @param {any} value */
function fits(value) {
  if (typeof value !== "object" || value === null) return true;
  // A test reads best without braces.
  if (!Array.isArray(value) && Object.keys(value).length === 1) return false;
  return flow(value).length <= MAX_FLOW;
}

/** @param {unknown} value @returns {string} */
function flow(value) {
  if (Array.isArray(value)) return `[${value.map(flow).join(", ")}]`;
  if (typeof value === "string") return scalar(value);
  if (typeof value !== "object" || value === null) return String(value);
  return `{${entriesOf(value).map(([key, item]) => `${scalar(key)}: ${flow(item)}`).join(", ")}}`;
}

/** Quoted unless it can only be read as this very string. @param {string} text */
function scalar(text) {
  const isPlain = /^[a-z\d][\w./:-]*( [\w./:-]+)*$/i.test(text) && !/: |:$/.test(text);
  const isOtherType = /^(null|true|false|yes|no|on|off)$/i.test(text) || !Number.isNaN(Number(text));
  if (isPlain && !isOtherType) return text;
  const escape = (/** @type {string} */ unseen) => `\\u${unseen.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(text).replace(/[\u007f-\u009f\u200b-\u200f\u2028-\u202e\u2066-\u2069\ufeff]/g, escape);
}

/** @param {object} mapping @returns {[string, any][]} */
function entriesOf(mapping) {
  /** @param {string} key */
  const rank = (key) => (ORDER.includes(key) ? ORDER.indexOf(key) : ORDER.length);
  const stated = Object.entries(mapping).filter(([, value]) => value !== undefined);
  return stated.sort(([a], [b]) => rank(a) - rank(b));
}

/** @param {string[]} lines */
function indented(lines) {
  return lines.map((line) => `  ${line}`);
}
