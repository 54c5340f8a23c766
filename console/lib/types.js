// The parts of the API's replies that the console reads.

/**
 * @typedef {object} Sandbox
 * @property {string} sandboxID
 * @property {string} owner
 * @property {string | null} name
 * @property {string | null} templateID
 * @property {"running" | "frozen" | "stopped"} phase
 * @property {string} worker `none` for a guarded command.
 * @property {number | null} cpuCount
 * @property {number | null} memoryMB
 * @property {number} [burstCpuCount]
 * @property {number} [burstMemoryMB]
 * @property {number | null} diskSizeMB
 * @property {number} savedBytes
 * @property {string | null} policy
 * @property {boolean} public
 * @property {string} startedAt
 * @property {string | null} deadline
 * @property {"freeze" | "kill" | null} onTimeout
 * @property {string | null} pausedAt
 * @property {number | null} pausedRetentionSeconds
 * @property {string | null} expiresAt When a paused one is deleted.
 * @property {string | null} waiting
 * @property {number | null} idleTimeout
 * @property {Record<string, string>} [metadata]
 * @property {{name: string, path: string, readOnly: boolean}[]} volumeMounts
 * @property {string[]} networks
 * @property {Whereabouts} [cluster]
 */

/** @typedef {{total: number, running: number, followers: Record<string, number>, matching: number, sandboxes: Sandbox[]}} Overview */

/**
 * @typedef {object} Whereabouts
 * @property {string | null} node
 * @property {string | null} version
 * @property {string | null} safeVersion
 * @property {{at: string, lostNode: string, version: string} | null} recovery
 */

/**
 * @typedef {object} Metric
 * @property {number} timestampUnix
 * @property {number} cpuUsedPct
 * @property {number} memUsed
 * @property {number} memTotal
 * @property {number} diskUsed
 * @property {number} diskTotal
 */

/** @typedef {{port: number, address: string, process: string | null}} Port */

/**
 * @typedef {object} Version
 * @property {string} id
 * @property {string} kind
 * @property {string} createdAt
 * @property {string | null} previous
 * @property {boolean} current
 * @property {boolean} memory
 * @property {number} changedBytes
 * @property {string[]} names
 * @property {boolean} [uploaded] Only in a cluster.
 */

/** @typedef {"allow" | "ask" | "deny" | "observe"} Verdict */

/**
 * @typedef {object} Decision
 * @property {string} time
 * @property {string} sandbox
 * @property {string} layer
 * @property {string} target
 * @property {Verdict} verdict
 * @property {string} rule
 * @property {string} [credential]
 * @property {string} [operation]
 * @property {string} [suggestion]
 * @property {string} [outcome]
 * @property {number} [status]
 * @property {string} [name] The sandbox's.
 * @property {string} [owner]
 * @property {string} [key]
 * @property {string} [address]
 * @property {string} [secret]
 * @property {number} bytes_up
 * @property {number} bytes_down
 */

/** @typedef {{host: string | null, latest: Decision, count: number, denied: number, bytesUp: number, bytesDown: number, new: boolean}} Tally */
/** @typedef {{groups: Tally[], total: number, exact: boolean, until: string}} Tallies */
/** @typedef {{id: string, entry: string, once: boolean, key: string, until: string | null}} Grant */

/** @typedef {{name: string, preset: boolean, owner?: string | null, updatedAt: string | null}} PolicyListing */
/** @typedef {Record<string, unknown>} PolicyDocument */
/** @typedef {{line: number | null, column: number | null, message: string, help: string | null}} Problem */
/** @typedef {{line: number | null, target: string, expected: Verdict, failure: string | null}} TestResult */
/** @typedef {{effect: string, traffic: string, before: string, after: string, count: number | null}} Change */
/** @typedef {{traffic: Change[], complete: boolean, loosened: string[], removed: string[], added: string[], recorded: Change[]}} Diff */
/** @typedef {{allowed: boolean | null, asks: boolean, reasons: string[], suggestion: string | null}} Trial */

/**
 * @typedef {object} Review
 * @property {Problem | null} error
 * @property {number} rules
 * @property {Problem[]} warnings
 * @property {TestResult[]} tests
 * @property {Diff | null} diff
 * @property {Trial | null} trial
 * @property {boolean} liftsNarrowing
 */

/** The name that people know a sandbox by. @param {Sandbox} sandbox */
export function nameOf(sandbox) {
  return sandbox.name ?? sandbox.sandboxID;
}

/** @param {Sandbox} sandbox */
export function isGuard(sandbox) {
  return sandbox.worker === "none";
}
