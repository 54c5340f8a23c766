import assert from 'node:assert/strict'
import { test } from 'node:test'
import { Sandbox } from './sdk.js'
import { count, create, items, pages, serving, unique } from './stage.js'

test('forks carry on from the same moment and then part', async (t) => {
  const source = await create(t, await serving())
  assert.equal(await count(source), 2)
  const timeoutMs = 600_000
  const forks = [...(await source.fork({ count: 2, timeoutMs })), ...(await Sandbox.fork(source.sandboxId, { timeoutMs }))]
  t.after(() => Promise.all(forks.map((fork) => fork.kill())))
  const all = [source, ...forks]
  assert.deepEqual(await Promise.all(all.map(count)), [3, 3, 3, 3])
  await forks[0].files.write('mine', 'x')
  assert.deepEqual(await Promise.all(all.map(({ files }) => files.exists('mine'))), [false, true, false, false])
})

test('a snapshot outlives its sandbox until it is deleted', async (t) => {
  const [source, name] = [await create(t, await serving()), unique('saved')]
  await source.files.write('note', 'before')
  const unnamed = await source.createSnapshot()
  assert.equal(await count(source), 2)
  await source.files.write('note', 'after')
  const named = await Sandbox.createSnapshot(source.sandboxId, { name })
  assert.deepEqual(await pages(source.listSnapshots({ limit: 1 })), [[named], [unnamed]])
  assert.deepEqual(await items(Sandbox.listSnapshots({ name })), [named])

  await source.kill()
  const [early, late] = [await create(t, unnamed.snapshotId), await create(t, name)]
  assert.deepEqual([await early.files.read('note'), await count(early)], ['before', 2])
  assert.deepEqual([await late.files.read('note'), await count(late)], ['after', 3])

  for (const { snapshotId } of [named, unnamed]) {
    assert.deepEqual([await Sandbox.deleteSnapshot(snapshotId), await Sandbox.deleteSnapshot(snapshotId)], [true, false])
    await assert.rejects(create(t, snapshotId), /404/)
  }
  assert.equal(await count(late), 4)
})
