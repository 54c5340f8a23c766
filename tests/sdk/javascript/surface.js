// Holds the table in docs/e2b.md to the installed SDK and to what the other tests called.
import assert from 'node:assert/strict'
import { readFileSync } from 'node:fs'
import { test } from 'node:test'
import { called, offered, returned } from './sdk.js'

/** The table spells names as Python does. */
const plain = (method) => method.replace('static ', '').replaceAll('_', '').toLowerCase()
const quoted = (cell) => [...cell.matchAll(/`(\w+)`/g)].map((match) => match[1])

const docs = readFileSync(new URL('../../../docs/e2b.md', import.meta.url), 'utf8')
const table = docs.split('\n## Methods\n')[1].split('\n## ')[0]
const statuses = new Map()
for (const row of table.split('\n').filter((line) => line.startsWith('| `'))) {
  const [, objects, names, status] = row.split('|')
  for (const title of quoted(objects)) {
    for (const name of quoted(names)) statuses.set(plain(`${title}.${name}`), status.trim())
  }
}

test('every public method is in the table', () => {
  assert.ok(offered.has('static Sandbox.create') && offered.has('Pty.resize'))
  assert.deepEqual([...offered].filter((method) => !statuses.has(plain(method))), [])
})

test('every method did what the table says', () => {
  const evidence = { Works: returned, Shorthand: returned, Refused: called }
  assert.deepEqual([...offered].filter((method) => !evidence[statuses.get(plain(method))]?.has(method)), [])
})
