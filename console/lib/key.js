// Who is signed in, and what their key may do. The gateway decides; this only explains.

/** @typedef {"read" | "create" | "exec" | "policy" | "secrets" | "approve" | "admin"} Scope */

/**
 * @typedef {object} Key
 * @property {string} owner
 * @property {Scope[]} scopes
 * @property {string | null} [name]
 * @property {string | null} [expiresAt]
 * @property {string[] | null} [sandboxes] The only ones that it reaches, if it is limited to some.
 * @property {string | null} [policy] The stored policy that it is bound to.
 */

/** @type {Key} */
export let key = { owner: "", scopes: [] };

/** @param {Key} signedIn */
export function setKey(signedIn) {
  key = signedIn;
}

export function isAdmin() {
  return key.scopes.includes("admin");
}

/** Why the key cannot reach beyond a few sandboxes, or null. */
export function limitedToSandboxes() {
  return key.sandboxes ? "Your key is limited to the sandboxes that it was granted." : null;
}

/** Why the key cannot do what needs this scope, or null if it can. @param {Scope} scope */
export function lacks(scope) {
  return key.scopes.includes(scope) ? null : `Your key lacks the ${scope} scope.`;
}

/** Why the key cannot make sandboxes, or null. */
export function cannotCreate() {
  return lacks("create") ?? limitedToSandboxes();
}

/** Why the key cannot open more than a policy allows now, or null. */
export function cannotWiden() {
  return lacks("policy") ?? (key.policy ? `Your key is bound to the policy ${key.policy}, and can only narrow it, with postern policy apply.` : null);
}

/** Why the key cannot add to a sandbox's policy, or null. */
export function cannotGrant() {
  return lacks("policy") ?? (key.policy ? `Your key is bound to the policy ${key.policy}, so it can open nothing beyond that.` : null);
}

/** Why the key cannot change stored policies, or null. */
export function cannotStore() {
  return cannotWiden() ?? limitedToSandboxes();
}
