import assert from 'node:assert/strict'
import { test } from 'node:test'
import { ALL_TRAFFIC } from 'e2b'
import { Sandbox } from './sdk.js'
import { API, OTHER, OTHER_ADDRESS, create, exchange, knock, reachable, serving, setting, visit } from './stage.js'

test('each update replaces what the sandbox reaches', async (t) => {
  const sandbox = await create(t, { allowInternetAccess: false })
  assert.deepEqual(await reachable(sandbox), [])
  for (const [network, expected] of [
    [{ allowOut: [API], denyOut: [ALL_TRAFFIC] }, [API]],
    [{ allowOut: ['*.example.test'], denyOut: [ALL_TRAFFIC] }, [API, OTHER]],
    [{ denyOut: [OTHER_ADDRESS] }, [API]],
    [{ allowInternetAccess: false }, []],
  ]) {
    await sandbox.updateNetwork(network)
    assert.deepEqual(await reachable(sandbox), expected, JSON.stringify(network))
    const info = await sandbox.getInfo()
    assert.partialDeepStrictEqual({ ...info, ...info.network }, network)
  }
  await Sandbox.updateNetwork(sandbox.sandboxId, {})
  assert.deepEqual(await reachable(sandbox), [API, OTHER, OTHER_ADDRESS])
})

test('rules set headers for their host alone', async (t) => {
  const rules = setting(API, { 'X-Team': 'blue', 'User-Agent': 'replaced' })
  const sandbox = await create(t, { network: { rules } })
  assert.deepEqual((await sandbox.getInfo()).network.rules, rules)
  const [api, other] = await exchange(sandbox, API, OTHER)
  assert.deepEqual([api['x-team'], api['user-agent']], ['blue', 'replaced'])
  assert.deepEqual([other['x-team'], other['user-agent']], [undefined, 'own'])
})

test('a private sandbox wants its traffic token, and shapes the way in', async (t) => {
  const network = { allowPublicTraffic: false, maskRequestHost: 'app.example.test:${PORT}', httpsPorts: [8443] }
  const sandbox = await create(t, await serving(), { network })
  assert.partialDeepStrictEqual((await sandbox.getInfo()).network, network)
  const header = 'e2b-traffic-access-token'
  for (const headers of [{}, { [header]: 'wrong' }]) assert.equal((await knock(sandbox, 8000, headers)).status, 403)
  for (const port of [8000, 8001, 8443]) {
    const { headers } = await visit(sandbox, port, { [header]: sandbox.trafficAccessToken })
    assert.deepEqual([headers.host, headers[header]], [`app.example.test:${port}`, undefined])
  }
  assert.ok(await sandbox.files.exists('server.py'))
})
