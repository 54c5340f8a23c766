// What Postern cannot do is refused by name.
import assert from 'node:assert/strict'
import { test } from 'node:test'
import { FileNotFoundError } from 'e2b'
import { Sandbox, Secret, Template } from './sdk.js'
import { API, items, setting, shared, unique } from './stage.js'

const IMAGE = 'images.example.test/acme/tiny:1'
const EGRESS = [
  ['egressProxy', { egressProxy: { address: 'proxy.example.test:1080' } }],
  ['dnsServers', { dnsServers: ['192.0.2.53'] }],
  ['iam.tokens', { rules: setting(API, { 'X-Id': '${e2b.identity.tokens.cloud}' }) }],
]

test('create refuses and makes nothing', async () => {
  const metadata = { mark: unique('refused') }
  const cloud = Secret.iamToken({ audience: 'cloud.example.test', tokenType: 'X509-SVID' })
  for (const [field, options] of [
    ['mcp', { mcp: { time: {} } }],
    ['iam', { iam: { tokens: { cloud } } }],
    ...EGRESS.map(([name, network]) => [name, { network }]),
  ]) {
    await assert.rejects(Sandbox.create({ metadata, ...options }), RegExp(`SandboxError: 400.*${field}`))
  }
  assert.deepEqual(await items(Sandbox.list({ query: { metadata } })), [])
})

test('a running sandbox refuses, and has no MCP gateway', async () => {
  const sandbox = await shared()
  for (const [field, network] of EGRESS) await assert.rejects(sandbox.updateNetwork(network), RegExp(`400.*${field}`))
  assert.equal(sandbox.getMcpUrl(), `https://${sandbox.getHost(50005)}/mcp`)
  await assert.rejects(sandbox.getMcpToken(), FileNotFoundError)
})

test('builds from what is not here are refused', async () => {
  for (const [message, template] of [
    [/aws/i, Template().fromAWSRegistry(IMAGE, { accessKeyId: 'made-up', secretAccessKey: 'made-up', region: 'eu-west-1' })],
    [/gcp/i, Template().fromGCPRegistry(IMAGE, { serviceAccountJSON: { type: 'made-up' } })],
    [/mcp-gateway/, Template().fromTemplate('mcp-gateway').addMcpServer('time')],
    [/devcontainer/, Template().fromTemplate('devcontainer').betaDevContainerPrebuild('/app').betaSetDevContainerStart('/app')],
  ]) {
    await assert.rejects(Template.build(template, unique('refused')), { name: 'BuildError', message })
  }
})
