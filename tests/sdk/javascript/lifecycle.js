import assert from 'node:assert/strict'
import { test } from 'node:test'
import { AuthenticationError, E2B, SandboxNotFoundError, SandboxNotRunningError } from 'e2b'
import { Sandbox } from './sdk.js'
import { count, create, eventually, items, knock, output, pages, serving, shared, unique } from './stage.js'

const isPaused = async (sandbox) => (await sandbox.getInfo()).state === 'paused'

/** `change` puts the deadline `ms` after some moment while it ran. */
async function assertDeadline(sandbox, ms, change) {
  const before = Date.now()
  await change()
  const [after, from] = [Date.now(), (await sandbox.getInfo()).endAt - ms]
  assert.ok(before - 1000 <= from && from <= after + 1000, `${from} is not from ${before} to ${after}`)
}

test('a sandbox is described as it was asked for', async (t) => {
  const metadata = { task: 'a b', empty: '' }
  const sandbox = await create(t, { metadata })
  const [{ sandboxId }, info] = [sandbox, await sandbox.getInfo()]
  const lifecycle = { onTimeout: 'kill', autoResume: false }
  assert.partialDeepStrictEqual(info, { sandboxId, name: 'base', state: 'running', metadata, cpuCount: 2, memoryMB: 1024, lifecycle })
  assert.ok(info.startedAt <= new Date() && new Date() < info.endAt)
  assert.deepEqual([await Sandbox.getInfo(sandboxId), await Sandbox.getFullInfo(sandboxId)], [info, info])
  assert.equal(await sandbox.isRunning(), true)
  await assert.rejects(new E2B({ apiKey: `e2b_${'0'.repeat(40)}` }).Sandbox.getInfo(sandboxId), AuthenticationError)
})

test('a repeated create gives the same sandbox', async (t) => {
  const options = { idempotencyKey: unique('key') }
  const [first, again] = await Promise.all([create(t, options), create(t, options)])
  assert.equal(again.sandboxId, first.sandboxId)
  assert.ok(await again.files.exists('/etc/hostname'))
})

test('a killed sandbox is gone by every route', async (t) => {
  const sandbox = await create(t)
  const waiting = await sandbox.commands.run('sleep 600', { background: true })
  assert.equal(await Sandbox.kill(sandbox.sandboxId), true)
  assert.deepEqual([await sandbox.isRunning(), await sandbox.kill()], [false, false])
  await assert.rejects(waiting.wait(), SandboxNotRunningError)
  await assert.rejects(sandbox.commands.run('true'), SandboxNotRunningError)
  for (const method of ['exists', 'read']) await assert.rejects(sandbox.files[method]('note'), SandboxNotRunningError)
  for (const method of ['getInfo', 'getMetrics', 'connect', 'pause', 'fork', 'createSnapshot']) {
    await assert.rejects(sandbox[method](), SandboxNotFoundError)
  }
  await assert.rejects(sandbox.setTimeout(9000), SandboxNotFoundError)
  await assert.rejects(sandbox.updateNetwork({}), SandboxNotFoundError)
  await assert.rejects(create(t, 'no-such-template'), /404.*no-such-template/)
})

test('the deadline moves and then kills', async (t) => {
  const sandbox = await create(t, { timeoutMs: 900_000 })
  await assertDeadline(sandbox, 600_000, () => sandbox.setTimeout(600_000))
  await assertDeadline(sandbox, 2_000_000, () => sandbox.connect({ timeoutMs: 2_000_000 }))
  await Sandbox.setTimeout(sandbox.sandboxId, 1000)
  await eventually(async () => !(await sandbox.isRunning()))
  await assert.rejects(sandbox.connect(), SandboxNotFoundError)
})

test('a pause keeps memory, and only connect ends it', async (t) => {
  const sandbox = await create(t, await serving())
  let expected = 2
  for (const method of ['pause', 'betaPause']) {
    for (const pause of [() => sandbox[method](), () => Sandbox[method](sandbox.sandboxId)]) {
      assert.deepEqual([await pause(), await pause()], [true, false])
      await assert.rejects(sandbox.commands.run('true'), SandboxNotRunningError)
      assert.deepEqual([(await knock(sandbox)).status, await sandbox.isRunning(), await isPaused(sandbox)], [502, false, true])
      await assertDeadline(sandbox, 700_000, () => sandbox.connect({ timeoutMs: 700_000 }))
      assert.equal(await count(sandbox), expected++)
    }
  }
})

test('a resume may reboot', async (t) => {
  const sandbox = await create(t, await serving())
  await sandbox.files.write('kept', 'on disk')
  await sandbox.pause()
  await sandbox.connect({ onResume: 'reboot', requestTimeoutMs: 300_000 })
  assert.equal(await sandbox.files.read('kept'), 'on disk')
  assert.match((await knock(sandbox)).body, /port is not open/)
})

test('the deadline may pause, and with autoResume traffic ends the pause', async (t) => {
  const lifecycle = { onTimeout: 'pause', autoResume: true }
  const sandbox = await create(t, await serving(), { lifecycle })
  assert.deepEqual((await sandbox.getInfo()).lifecycle, lifecycle)
  assert.equal(await count(sandbox), 2)
  await sandbox.setTimeout(1000)
  await eventually(() => isPaused(sandbox))
  assert.deepEqual([await count(sandbox), await isPaused(sandbox)], [3, false])
  assert.equal(await sandbox.pause(), true)
  assert.equal(await output(sandbox, 'echo awake'), 'awake')
})

test('lists are filtered, ordered and paged', async (t) => {
  const [metadata, template] = [{ 'a&b c': unique('50% + ž=/') }, await serving()]
  const made = [await create(t, { metadata }), await create(t, template, { metadata }), await create(t, { metadata })]
  const ids = (infos) => infos.map(({ sandboxId }) => sandboxId)
  const listed = async (query, order) => ids(await items(Sandbox.list({ query: { metadata, ...query }, order })))
  const [a, b, c] = ids(made)
  await made[1].pause()
  assert.deepEqual(await listed({}, 'asc'), [a, b, c])
  assert.deepEqual([await listed({ state: ['paused'] }), await listed({ template })], [[b], [b]])
  assert.deepEqual(await listed({ state: ['running'] }), [c, a])
  assert.deepEqual(await listed({ state: ['running', 'paused'], startedAfter: new Date(0) }), [c, b, a])
  assert.deepEqual(await listed({ startedAfter: new Date(Date.now() + 3_600_000) }), [])
  assert.deepEqual((await pages(Sandbox.list({ query: { metadata }, limit: 2 }))).map(ids), [[c, b], [a]])
})

test('metrics follow the guest', async () => {
  const sandbox = await shared()
  const latest = async () => (await sandbox.getMetrics()).at(-1)
  const last = await eventually(latest)
  assert.ok(last.cpuCount === 2 && 0 < last.memUsed && last.memUsed < last.memTotal, JSON.stringify(last))
  await sandbox.commands.run('fallocate -l 1G /var/tmp/ballast')
  await eventually(async () => (await latest()).diskUsed > last.diskUsed + (900 << 20))
  const later = await Sandbox.getMetrics(sandbox.sandboxId, { start: new Date(+last.timestamp + 2000) })
  assert.ok(later.length > 0 && later.every(({ timestamp }) => timestamp > last.timestamp))
})
