import assert from 'node:assert/strict'
import { test } from 'node:test'
import { GitAuthError, GitUpstreamError } from 'e2b'
import { LOGIN, output, unique, workplace } from './stage.js'

const REMOTE = 'https://git.example.test/acme/app.git'

test('a repository is made and edited', async () => {
  const { sandbox, files, folder } = await workplace()
  const [{ git }, note, local] = [sandbox, `${folder}/note`, { scope: 'local', path: folder }]
  await git.init(folder, { initialBranch: 'trunk' })
  await git.configureUser('An Agent', 'agent@example.test', local)
  await git.setConfig('core.abbrev', '12', local)
  assert.equal(await git.getConfig('core.abbrev', local), '12')
  await files.write(note, 'first')
  await git.add(folder)
  assert.partialDeepStrictEqual((await git.status(folder)).fileStatus, [{ name: 'note', status: 'added' }])
  await git.commit(folder, "it's the first")

  await git.createBranch(folder, 'side')
  await files.write(note, 'second')
  await git.restore(folder, { paths: ['note'] })
  assert.equal(await files.read(note), 'first')
  await git.commit(folder, 'undone', { allowEmpty: true })
  await git.reset(folder, { mode: 'hard', target: 'HEAD~' })
  assert.equal(await output(sandbox, 'git log --format=%an:%s', { cwd: folder }), "An Agent:it's the first")
  assert.deepEqual(await git.branches(folder), { branches: ['side', 'trunk'], currentBranch: 'side' })
  await git.checkoutBranch(folder, 'trunk')
  await git.deleteBranch(folder, 'side')
  assert.deepEqual(await git.branches(folder), { branches: ['trunk'], currentBranch: 'trunk' })
  await assert.rejects(git.pull(folder), GitUpstreamError)
})

test('work travels through a git server that wants a password', async () => {
  const { sandbox, files, folder } = await workplace()
  const [{ git }, branch, first, second] = [sandbox, unique('work'), `${folder}/1`, `${folder}/2`]
  await assert.rejects(git.clone(REMOTE, { path: first }), GitAuthError)
  await git.clone(REMOTE, { path: first, ...LOGIN })
  assert.equal(await git.remoteGet(first, 'origin'), REMOTE)
  await git.createBranch(first, branch)
  await files.write(`${first}/README`, branch)
  await git.add(first, { files: ['README'] })
  await git.commit(first, 'Change it', { authorName: 'An Agent', authorEmail: 'agent@example.test' })
  await git.push(first, { remote: 'origin', branch, ...LOGIN })

  await git.dangerouslyAuthenticate({ host: 'git.example.test', ...LOGIN })
  await git.init(second)
  await git.remoteAdd(second, 'origin', REMOTE)
  await git.pull(second, { remote: 'origin', branch })
  assert.equal(await files.read(`${second}/README`), branch)
})
