// Lays a tree out in lanes, one node a row, children above their parents.

/** @typedef {{id: string, previous: string | null}} TreeNode */

/**
 * @typedef {object} Row
 * @property {number} lane Of the row's node.
 * @property {number[]} children The lanes that come down into it.
 * @property {number[]} passing The lanes that pass it by.
 * @property {boolean} hasParent Whether its lane goes on down.
 */

/** @param {TreeNode[]} nodes Newest first. @returns {Row[]} */
export function layOut(nodes) {
  const below = new Set(nodes.map((node) => node.id));
  /** The node that each lane leads down to. @type {(string | null)[]} */
  const lanes = [];
  /** @param {(awaited: string | null) => boolean} test */
  const lanesWhere = (test) => lanes.flatMap((awaited, lane) => (test(awaited) ? [lane] : []));
  return nodes.map(({ id, previous }) => {
    below.delete(id);
    const children = lanesWhere((awaited) => awaited === id);
    const passing = lanesWhere((awaited) => awaited !== id && awaited !== null);
    const lane = children[0] ?? lanesWhere((awaited) => awaited === null)[0] ?? lanes.length;
    const hasParent = previous !== null && below.has(previous);
    for (const child of children) lanes[child] = null;
    lanes[lane] = hasParent ? previous : null;
    return { lane, children, passing, hasParent };
  });
}
