// The world around the gateway, as tests/e2e/sdks.rs sets it, and the sandboxes that tests share.
import assert from 'node:assert/strict'
import { randomUUID } from 'node:crypto'
import { readFileSync } from 'node:fs'
import { get } from 'node:http'
import { text } from 'node:stream/consumers'
import { setTimeout } from 'node:timers/promises'
import { Sandbox } from './sdk.js'

export const API = 'api.example.test'
export const OTHER = 'other.example.test'
export const OTHER_ADDRESS = process.env.STAGE_OTHER_ADDRESS
export const LOGIN = { username: 'builder', password: 'made-up-password' }

export const unique = (stem) => `${stem}-${randomUUID().slice(0, 8)}`
export const output = async (sandbox, command, options) => (await sandbox.commands.run(command, options)).stdout.trim()
/** E2B's `rules`, for one host. */
export const setting = (host, headers) => ({ [host]: [{ transform: { headers } }] })

/** The first true answer of `probe`. */
export async function eventually(probe) {
  for (const deadline = Date.now() + 120_000; Date.now() < deadline; await setTimeout(100)) {
    const answer = await probe()
    if (answer) return answer
  }
  assert.fail(`it never came true: ${probe}`)
}

export async function pages(paginator) {
  const found = []
  while (paginator.hasNext) assert.ok(found.push(await paginator.nextItems()) < 100, 'the pages never end')
  return found
}

export const items = async (paginator) => (await pages(paginator)).flat()

/** A request to a port URL. It goes to the gateway, whatever the host. */
export async function knock(sandbox, port = 8000, headers = {}, path = '/') {
  const options = { headers: { host: sandbox.getHost(port), ...headers }, agent: false, signal: AbortSignal.timeout(120_000) }
  const response = await new Promise((resolve, reject) => {
    get(new URL(path, process.env.E2B_API_URL), options, resolve).on('error', reject)
  })
  return { status: response.statusCode, body: await text(response) }
}

/** What server.py answers. */
export async function visit(sandbox, port, headers) {
  const { status, body } = await knock(sandbox, port, headers)
  assert.equal(status, 200, body)
  return JSON.parse(body)
}

export const count = async (sandbox) => (await visit(sandbox)).count

/** The requests that reached an origin with `mark` in their path. */
function arrivals(mark) {
  const lines = readFileSync(process.env.STAGE_LEDGER, 'utf8').split('\n').filter(Boolean)
  return lines.map((line) => JSON.parse(line)).filter((entry) => entry.path.includes(mark))
}

/** Which of the two names and the bare address the sandbox gets a request through to. */
export async function reachable(sandbox) {
  const mark = unique('probe')
  const urls = [API, OTHER, OTHER_ADDRESS].map((host) => `http://${host}/${mark}/${host}`)
  await sandbox.commands.run(`curl -s -m 20 ${urls.join(' ')}; true`)
  return arrivals(mark).map((entry) => entry.path.split('/').at(-1))
}

/** The headers that arrive at each host over HTTPS, then the text that the sandbox got back. */
export async function exchange(sandbox, ...hosts) {
  const mark = unique('exchange')
  const answer = await output(sandbox, `curl -fsS -A own ${hosts.map((host) => `https://${host}/${mark}`).join(' ')}`)
  const arrived = arrivals(mark)
  assert.deepEqual(arrived.map((entry) => entry.origin), hosts)
  return [...arrived.map((entry) => entry.headers), answer]
}

/** A sandbox that ends with the test `t`. */
export async function create(t, ...parameters) {
  const sandbox = await Sandbox.create(...parameters)
  t.after(() => sandbox.kill())
  return sandbox
}

function once(make) {
  let made
  return () => (made ??= make())
}

/** For the tests that leave its life and its network alone. */
export const shared = once(() => Sandbox.create({ timeoutMs: 3_600_000, envs: { FROM_CREATE: 'a b' } }))

/** The shared sandbox, and a new folder in it. */
export async function workplace() {
  const [sandbox, folder] = [await shared(), unique('/home/user/work')]
  assert.ok(await sandbox.files.makeDir(folder))
  return { sandbox, files: sandbox.files, folder }
}

/** A template in which server.py runs and has counted to 1. */
export const serving = once(async () => {
  const sandbox = await Sandbox.create()
  await sandbox.files.write('server.py', readFileSync(new URL('../server.py', import.meta.url), 'utf8'))
  await sandbox.files.write('server.pem', readFileSync(process.env.STAGE_SERVER_PEM, 'utf8'))
  const server = await sandbox.commands.run('python3 server.py', { background: true, timeoutMs: 0 })
  await server.disconnect()
  await eventually(async () => (await knock(sandbox)).status === 200)
  const snapshot = await sandbox.createSnapshot({ name: 'serving' })
  await sandbox.kill()
  return snapshot.snapshotId
})
