import assert from 'node:assert/strict'
import { test } from 'node:test'
import { Sandbox, Volume } from './sdk.js'
import { unique } from './stage.js'

test('a volume holds files with and without a sandbox', async () => {
  const name = unique('data')
  const volume = await Volume.create(name)
  assert.equal((await Volume.getInfo(volume.volumeId)).name, name)
  assert.ok((await Volume.list()).some((each) => each.name === name))

  await volume.makeDir('/a/b', { force: true })
  assert.equal((await volume.writeFile('/a/b/file', 'first')).size, 5)
  await volume.writeFile('/a/b/file', new Blob(['second']).stream())
  await assert.rejects(volume.writeFile('/a/b/file', 'third', { force: false }), /409/)
  assert.equal((await volume.updateMetadata('/a/b/file', { mode: 0o600 })).mode, 0o600)
  assert.deepEqual((await volume.list('/', { depth: 2 })).map((each) => each.path), ['/a', '/a/b'])
  assert.equal(await (await Volume.connect(volume.volumeId)).readFile('/a/b/file'), 'second')

  const sandbox = await Sandbox.create({ volumeMounts: { '/mnt/data': name } })
  assert.equal((await sandbox.commands.run('cd /mnt/data; ln -s a/b/file link; cat link')).stdout, 'second')
  await sandbox.kill()

  assert.equal((await volume.getInfo('link')).target, 'a/b/file')
  await volume.remove('/a')
  assert.equal(await volume.exists('/a'), false)
  assert.deepEqual([await Volume.destroy(volume.volumeId), await Volume.destroy(volume.volumeId)], [true, false])
})
