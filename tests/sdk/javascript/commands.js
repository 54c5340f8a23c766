import assert from 'node:assert/strict'
import { hash, randomBytes } from 'node:crypto'
import { test } from 'node:test'
import { AuthenticationError, CommandExitError, InvalidArgumentError, NotFoundError, TimeoutError } from 'e2b'
import { Sandbox } from './sdk.js'
import { eventually, output, shared } from './stage.js'

const keys = (text) => new TextEncoder().encode(text)

function screen() {
  let shown = ''
  return {
    onData: (data) => void (shown += Buffer.from(data)),
    shows: (text) => eventually(() => shown.includes(text)),
  }
}

test('output arrives whole and through callbacks', async () => {
  const [sandbox, out, err] = [await shared(), [], []]
  const result = await sandbox.commands.run("seq 30000; printf 'žluť 🙂' >&2", {
    onStdout: (text) => out.push(text),
    onStderr: (text) => err.push(text),
  })
  const numbers = Array.from({ length: 30000 }, (_, n) => `${n + 1}\n`).join('')
  assert.deepEqual([result.stdout, out.join('')], [numbers, numbers])
  assert.deepEqual([result.stderr, err.join(''), result.exitCode], ['žluť 🙂', 'žluť 🙂', 0])
})

test('a failure carries its code and output', async () => {
  const failing = (await shared()).commands.run('echo out; echo err >&2; exit 3')
  await assert.rejects(failing, { name: 'CommandExitError', exitCode: 3, stdout: 'out\n', stderr: 'err\n' })
})

test("user, folder and variables are the caller's", async () => {
  const [sandbox, show] = [await shared(), 'cat; echo "$(id -un) $PWD $FROM_CREATE $OWN"']
  assert.equal(await output(sandbox, show), 'user /home/user a b')
  const chosen = { user: 'root', cwd: '/tmp', envs: { OWN: "it's", FROM_CREATE: 'c' } }
  assert.equal(await output(sandbox, show, chosen), "root /tmp c it's")
  await assert.rejects(output(sandbox, 'true', { user: 'nobody-here' }), AuthenticationError)
  await assert.rejects(output(sandbox, 'true', { cwd: '/missing' }), InvalidArgumentError)
})

test('a timeout ends the command', async () => {
  const { commands } = await shared()
  await assert.rejects(commands.run('sleep 601', { timeoutMs: 1000 }), TimeoutError)
  await eventually(async () => (await commands.list()).every(({ args }) => !args.includes('sleep 601')))
})

test('background commands are listed and killed', async () => {
  const { commands } = await shared()
  const first = await commands.run('sleep 600', { background: true, cwd: '/tmp', envs: { A: '1' } })
  const second = await commands.run('sleep 600', { background: true })
  const listed = (await commands.list()).find(({ pid }) => pid === first.pid)
  assert.partialDeepStrictEqual(listed, { cmd: '/bin/bash', args: ['-l', '-c', 'sleep 600'], cwd: '/tmp', envs: { A: '1' } })

  assert.deepEqual([await first.kill(), await commands.kill(second.pid)], [true, true])
  for (const handle of [first, second]) await assert.rejects(handle.wait(), { exitCode: 137 })
  assert.equal(await commands.kill(first.pid), false)
  await assert.rejects(commands.connect(first.pid), NotFoundError)
})

test('input arrives in order by every way', async () => {
  const [{ commands }, binary] = [await shared(), randomBytes(100_000)]
  const handle = await commands.run('sha256sum', { background: true, stdin: true })
  await handle.sendStdin('é')
  await commands.sendStdin(handle.pid, binary)
  const stream = commands.streamInput(handle.pid)
  for (const chunk of ['one', binary, 'two']) await stream.send(chunk)
  await stream.close()
  await handle.closeStdin()
  const sent = Buffer.concat([keys('é'), binary, keys('one'), binary, keys('two')])
  assert.equal((await handle.wait()).stdout, `${hash('sha256', sent)}  -\n`)
})

test('a command outlives its connection and is reattached', async () => {
  const sandbox = await shared()
  const handle = await sandbox.commands.run('tr a-z A-Z', { background: true, stdin: true })
  await handle.disconnect()
  const { commands } = await Sandbox.connect(sandbox.sandboxId)
  const again = await commands.connect(handle.pid)
  await commands.sendStdin(handle.pid, 'still here')
  await commands.closeStdin(handle.pid)
  assert.equal((await again.wait()).stdout, 'STILL HERE')
})

test('a terminal is typed into and resized', async () => {
  const [{ pty }, { onData, shows }] = [await shared(), screen()]
  const handle = await pty.create({ rows: 24, cols: 80, user: 'root', cwd: '/tmp', envs: { A: '1' }, onData })
  await pty.sendInput(handle.pid, keys('echo $(stty size) $TERM $USER $PWD $A\n'))
  await shows('24 80 xterm-256color root /tmp 1')
  await pty.resize(handle.pid, { rows: 50, cols: 132 })
  // Each key takes effect while the stream is still open.
  const stream = pty.streamInput(handle.pid)
  await stream.send('stty size\n')
  await shows('50 132')
  await stream.send('exit 0\n')
  await stream.close()
  assert.equal((await handle.wait()).exitCode, 0)
})

test('a terminal is reattached and killed', async () => {
  const [{ pty }, { onData, shows }] = [await shared(), screen()]
  const first = await pty.create({ rows: 24, cols: 80, onData() {} })
  await pty.sendInput(first.pid, keys('kept=42\n'))
  await first.disconnect()

  const again = await pty.connect(first.pid, { onData })
  await pty.sendInput(first.pid, keys('echo value-$kept\n'))
  await shows('value-42')
  assert.equal(await pty.kill(first.pid), true)
  await assert.rejects(again.wait(), CommandExitError)
  assert.equal(await pty.kill(first.pid), false)
})
