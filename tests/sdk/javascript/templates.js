import assert from 'node:assert/strict'
import { test } from 'node:test'
import { fileURLToPath } from 'node:url'
import { Template, sdk } from './sdk.js'
import { LOGIN, create, eventually, knock, output, serving, unique } from './stage.js'

const fileContextPath = fileURLToPath(new URL('../context', import.meta.url))
const SMALL = { cpuCount: 1, memoryMB: 512 }

test('every step of a build shows in its sandboxes, and a failed build changes nothing', async (t) => {
  const template = Template({ fileContextPath })
    .fromTemplate('base')
    .setEnvs({ MODE: 'a b' })
    .makeDir('/srv/site', { user: 'root' })
    .copy('app', '/srv/site', { user: 'user' })
    .copyItems([{ src: 'tool', dest: '/usr/local/bin/', mode: 0o755, gzip: false }])
    .setUser('root')
    .rename('/srv/site/lib/nested.txt', '/srv/site/moved.txt')
    .remove('/srv/site/lib', { recursive: true })
    .makeSymlink('index.html', '/srv/site/link')
    .setUser('user')
    .setWorkdir('/srv/site')
    .runCmd(['echo "built in $PWD with $MODE"', 'tool >/tmp/builder'])
    .setStartCmd('python3 -m http.server 8000', sdk.waitForPort(8000))
  const [name, logs] = [unique('web'), []]
  const build = await Template.build(template, name, { ...SMALL, onBuildLogs: ({ message }) => logs.push(message) })
  assert.equal(logs.filter((line) => line.includes('built in /srv/site with a b')).length, 1, logs.join('\n'))
  assert.deepEqual([await Template.exists(name), await Template.aliasExists('no-such-template')], [true, false])

  assert.equal((await Template.assignTags(name, ['stable', 'spare'])).buildId, build.buildId)
  await Template.removeTags(name, 'spare')
  const failing = Template().fromTemplate(name).skipCache().runCmd('echo the $((6 * 7))nd cause; exit 7')
  const second = await Template.buildInBackground(failing, name, SMALL)
  await eventually(async () => (await Template.getBuildStatus(second)).status === 'error')
  const { reason, logEntries } = await Template.getBuildStatus(second)
  assert.match(reason.message, /7/)
  assert.ok(logEntries.some(({ message }) => message.includes('the 42nd cause')))
  const tags = (await Template.getTags(build.templateId)).map(({ tag, buildId }) => [tag, buildId])
  assert.deepEqual(Object.fromEntries(tags), { default: build.buildId, stable: build.buildId })

  const sandbox = await create(t, `${name}:stable`)
  assert.deepEqual(await knock(sandbox, 8000, {}, '/link'), { status: 200, body: 'hello from the context\n' })
  const script = 'echo "$MODE" $PWD $(nproc) $(ls) $(stat -c %U index.html) $(cat /tmp/builder)'
  assert.equal(await output(sandbox, script), 'a b /srv/site 1 index.html link moved.txt user tool of user')
})

test('an image comes from a registry that wants a password', async (t) => {
  const name = unique('tiny')
  const template = Template().fromImage('images.example.test/acme/tiny:1', LOGIN).setReadyCmd('ls /app/new')
  await Template.build(template, name, SMALL)
  assert.equal(await (await create(t, name)).files.read('/app/new'), 'new')
})

// The world has no public registry to build these from.
test('shorthands are only an image or a command', async () => {
  for (const image of ['Alpine', 'Arch', 'Base', 'Bun', 'Debian', 'Fedora', 'Node', 'Python', 'Ubuntu']) {
    const { fromImage, ...rest } = JSON.parse(await Template.toJSON(Template()[`from${image}Image`]()))
    assert.match(fromImage, RegExp(image, 'i'))
    assert.deepEqual(rest, { steps: [], force: false })
  }
  const template = Template().fromDockerfile('FROM base').aptInstall('a').bunInstall('b').npmInstall('c').pipInstall('d')
  const lines = Template.toDockerfile(template.gitClone('https://git.example.test/e')).trim().split('\n').slice(-5)
  assert.deepEqual(lines.map((line) => line.match(/^RUN (\S+)/)[1]), ['apt-get', 'bun', 'npm', 'pip', 'git'])
  assert.equal(sdk.waitForTimeout(1000).getCmd(), 'sleep 1')
  assert.equal(typeof sdk.defaultBuildLogger(), 'function')
})

test('the base image has what the ready checks run', async (t) => {
  const sandbox = await create(t, await serving())
  for (const [check, there, absent] of [
    [sdk.waitForFile, 'server.py', 'missing'],
    [sdk.waitForPort, 8000, 8002],
    [sdk.waitForProcess, 'python3', 'missing'],
    [sdk.waitForURL, 'http://localhost:8000', 'http://localhost:8002'],
  ]) {
    await sandbox.commands.run(`${check(there).getCmd()} && ! ${check(absent).getCmd()}`)
  }
})
