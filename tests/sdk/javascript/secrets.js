import assert from 'node:assert/strict'
import { test } from 'node:test'
import { SecretError, SecretNotFoundError } from 'e2b'
import { Secret } from './sdk.js'
import { API, OTHER, create, exchange, pages, setting, unique } from './stage.js'

test('secrets are kept, listed and destroyed', async () => {
  const [name, metadata] = [unique('token'), { team: 'blue' }]
  const made = await Secret.create(name, 'made-up-1', { metadata })
  assert.partialDeepStrictEqual(made, { name, version: 1, metadata })
  assert.deepEqual([await Secret.getInfo(name), await Secret.getInfo(made.secretId)], [made, made])
  await assert.rejects(Secret.create(name, 'made-up-2'), SecretError)
  const updated = await Secret.update(made.secretId, 'made-up-2')
  assert.partialDeepStrictEqual(updated, { secretId: made.secretId, version: 2, metadata })

  const another = await Secret.create(unique('token'), 'made-up-3')
  assert.deepEqual(new Set(await pages(Secret.list({ limit: 1 }))), new Set([[updated], [another]]))
  assert.deepEqual([await Secret.exists(name), await Secret.destroy(name)], [true, true])
  assert.deepEqual([await Secret.exists(name), await Secret.destroy(name)], [false, false])
  await assert.rejects(Secret.getInfo(name), SecretNotFoundError)
})

test('a secret reaches its origin and never the guest', async (t) => {
  const [name, value] = [unique('token'), unique('made-up')]
  await Secret.create(name, value)
  const sandbox = await create(t, { network: { rules: setting(API, { Authorization: `Bearer ${Secret.fill(name)}` }) } })
  const [api, other, echoed] = await exchange(sandbox, API, OTHER)
  assert.deepEqual([api.authorization, other.authorization], [`Bearer ${value}`, undefined])
  assert.ok(echoed.includes('Bearer ***') && !echoed.includes(value), echoed)

  await Secret.update(name, 'made-up-anew')
  assert.equal((await exchange(sandbox, API))[0].authorization, 'Bearer made-up-anew')
})

test('an identity token reaches its origin and never the guest', async (t) => {
  const cloud = Secret.iamToken({ audience: 'cloud.example.test', tokenType: 'JWT-SVID' })
  const transform = ({ iam }) => ({ headers: { Authorization: `Bearer ${iam.tokens.cloud}` } })
  const sandbox = await create(t, { iam: { tokens: { cloud } }, network: { rules: { [API]: [{ transform }] } } })
  const [api, , echoed] = await exchange(sandbox, API, OTHER)
  const [, payload, signature] = api.authorization.split('.')
  const claims = JSON.parse(Buffer.from(payload, 'base64url'))
  assert.partialDeepStrictEqual(claims, { aud: 'cloud.example.test', sandbox_id: sandbox.sandboxId })
  assert.ok(!echoed.includes(signature), echoed)
})
