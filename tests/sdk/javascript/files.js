import assert from 'node:assert/strict'
import { hash, randomBytes } from 'node:crypto'
import { buffer } from 'node:stream/consumers'
import { test } from 'node:test'
import { AuthenticationError, FileNotFoundError, InvalidArgumentError, NotEnoughSpaceError, TimeoutError } from 'e2b'
import { sdk } from './sdk.js'
import { eventually, output, shared, workplace } from './stage.js'

const BYTES = randomBytes(300_000)
const BLOB = new Blob([BYTES])
const MD5 = hash('md5', BYTES)

test('text is written, read and replaced', async () => {
  const { sandbox, files, folder } = await workplace()
  const name = 'a b+c%20&ž.txt'
  const path = `${folder}/new/${name}`
  assert.partialDeepStrictEqual(await files.write(path, 'a long first text 🙂'), { name, path, type: 'file' })
  assert.equal(await output(sandbox, `cat '${path}'`), 'a long first text 🙂')
  for (const text of ['short', '']) {
    await files.write(path, text)
    assert.equal(await files.read(path), text)
  }
})

test('bytes survive every way in and out', async () => {
  const { sandbox, files, folder } = await workplace()
  await files.write(`${folder}/buffer`, await BLOB.arrayBuffer())
  await files.write(`${folder}/raw`, BLOB, { useOctetStream: true })
  await files.write(`${folder}/gzip`, BLOB, { gzip: true })
  await files.write(`${folder}/stream`, BLOB.stream())
  assert.deepEqual((await output(sandbox, 'md5sum * | cut -c -32', { cwd: folder })).split('\n'), Array(4).fill(MD5))

  const read = (options) => files.read(`${folder}/raw`, options)
  assert.equal(hash('md5', await read({ format: 'bytes' })), MD5)
  assert.equal(hash('md5', await read({ format: 'bytes', gzip: true })), MD5)
  assert.equal(hash('md5', await (await read({ format: 'blob' })).bytes()), MD5)
  assert.equal(hash('md5', await buffer(await read({ format: 'stream' }))), MD5)
})

test('several files are written at once', async () => {
  const { files, folder } = await workplace()
  const entries = ['one', 'two'].map((data) => ({ path: `${folder}/${data}/same`, data }))
  const written = await files.writeFiles(entries)
  assert.deepEqual(written.map(({ path }) => path), entries.map(({ path }) => path))
  for (const { path, data } of entries) assert.equal(await files.read(path), data)
})

test('relative paths and ownership follow the user', async () => {
  const { files } = await shared()
  for (const [user, home] of [[undefined, '/home/user'], ['root', '/root']]) {
    assert.equal((await files.write('own/note', home, { user })).path, `${home}/own/note`)
    assert.equal(await files.read('own/note', { user }), home)
    assert.equal((await files.getInfo('own/note', { user })).owner, user ?? 'user')
  }
})

test('an entry is described, with its metadata', async () => {
  const { sandbox, files, folder } = await workplace()
  const metadata = { author: 'an agent' }
  assert.deepEqual((await files.write(`${folder}/file`, '12345', { metadata })).metadata, metadata)
  await sandbox.commands.run('chmod 640 file; touch -d @1700000000 file; ln -s file link', { cwd: folder })
  assert.partialDeepStrictEqual(await files.getInfo(`${folder}/file`), {
    name: 'file',
    type: 'file',
    size: 5,
    mode: 0o640,
    permissions: '-rw-r-----',
    owner: 'user',
    group: 'user',
    modifiedTime: new Date(1_700_000_000_000),
    metadata,
  })
  assert.equal((await files.getInfo(`${folder}/link`)).symlinkTarget, `${folder}/file`)
})

test('folders are made, listed, moved and removed', async () => {
  const { files, folder } = await workplace()
  const listing = async (depth) => (await files.list(folder, { depth })).map(({ path }) => path.slice(folder.length))
  assert.deepEqual([await files.makeDir(`${folder}/a/b`), await files.makeDir(`${folder}/a/b`)], [true, false])
  await files.write(`${folder}/a/b/c`, 'x')
  assert.deepEqual([await listing(), await listing(2)], [['/a'], ['/a', '/a/b']])

  assert.partialDeepStrictEqual(await files.rename(`${folder}/a/b`, `${folder}/z`), { path: `${folder}/z`, type: 'dir' })
  assert.deepEqual([await files.exists(`${folder}/z/c`), await files.exists(`${folder}/a/b`)], [true, false])
  await files.remove(`${folder}/z`)
  assert.deepEqual(await listing(9), ['/a'])
})

test('each fault with a file has its error', async () => {
  const { sandbox, files, folder } = await workplace()
  const missing = `${folder}/missing`
  for (const method of ['read', 'getInfo', 'list']) await assert.rejects(files[method](missing), FileNotFoundError)
  await assert.rejects(files.rename(missing, `${folder}/other`), FileNotFoundError)
  await assert.rejects(files.watchDir(missing, () => {}), FileNotFoundError)
  await assert.rejects(files.read(folder), InvalidArgumentError)
  await assert.rejects(files.read('/etc/hostname', { user: 'nobody-here' }), AuthenticationError)
  await sandbox.commands.run(`mount -t tmpfs -o size=4k,mode=777 tiny ${folder}`, { user: 'root' })
  await assert.rejects(files.write(`${folder}/large`, BLOB), NotEnoughSpaceError)
})

test('a watch reports each kind of change', async () => {
  const { sandbox, files, folder } = await workplace()
  await files.makeDir(`${folder}/sub`)
  const [flat, deep] = [new Set(), []]
  const handles = [
    await files.watchDir(folder, ({ type, name }) => flat.add(`${type} ${name}`)),
    await files.watchDir(folder, (event) => deep.push(event), { recursive: true, includeEntry: true }),
  ]
  await sandbox.commands.run('echo x >a; chmod 600 a; mv a b; touch sub/deep; rm b', { cwd: folder })
  await eventually(() => flat.has('remove b'))
  assert.deepEqual(flat, new Set(['create a', 'write a', 'chmod a', 'rename a', 'create b', 'remove b']))
  const event = await eventually(() => deep.find(({ name }) => name === 'sub/deep'))
  assert.partialDeepStrictEqual(event.entry, { path: `${folder}/sub/deep`, type: 'file' })
  for (const handle of handles) await handle.stop()
})

test('a watch ends at its timeout', async () => {
  const { files, folder } = await workplace()
  let ending
  await files.watchDir(folder, () => {}, { timeoutMs: 8000, onExit: (error) => void (ending = error) })
  assert.ok((await eventually(() => ending)) instanceof TimeoutError)
})

test('signed URLs move one file with no other credential', async () => {
  const { sandbox, folder } = await workplace()
  const [path, body] = [`${folder}/a b.txt`, new FormData()]
  const status = async (url, options) => (await fetch(url, options)).status
  body.append('file', new Blob(['by link']), 'ignored')
  assert.equal(await status(await sandbox.uploadUrl(path, { useSignatureExpiration: 600 }), { method: 'POST', body }), 200)
  const link = await sandbox.downloadUrl(path)
  assert.equal(await (await fetch(link)).text(), 'by link')
  assert.equal(await status(await sandbox.downloadUrl(path, { user: 'root', useSignatureExpiration: 600 })), 200)

  assert.equal(await status(await sandbox.downloadUrl(path, { useSignatureExpiration: -60 })), 401)
  assert.equal(await status(link.replace('b.txt', 'c.txt')), 401)
  assert.equal(await status(link, { method: 'POST', body }), 401)
  const foreign = new URL(link)
  const { signature } = await sdk.getSignature({ path, operation: 'read', envdAccessToken: 'another token' })
  foreign.searchParams.set('signature', signature)
  assert.equal(await status(foreign), 401)

  body.set('file', new Blob(['named by the form']), `${folder}/chosen`)
  assert.equal(await status(await sandbox.uploadUrl(), { method: 'POST', body }), 200)
  assert.equal(await sandbox.files.read(`${folder}/chosen`), 'named by the form')
})
