// The SDK, unpatched, behind proxies that pass each call on and note the method for surface.js.
import { readFileSync } from 'node:fs'
import * as e2b from 'e2b'
import ts from 'typescript'

// These prepare requests and send none, or only carry data.
const PLUMBING = /^(ApiClient|ConnectionConfig|VolumeConnectionConfig|EnvdApiClient|LogEntry.*|.*Error)$/
// Base classes, under the names by which users know them.
const TITLES = { SandboxApi: 'Sandbox', TemplateBase: 'Template' }

export const called = new Set()
export const returned = new Set()
/** Every public method, as `Object.method` or `static Object.method`. */
export const offered = declaredMethods()

const titles = new Set([...offered].map((method) => method.match(/(\w+)\./)[1]))
const targets = new WeakMap()

function declaredMethods() {
  const file = new URL('index.d.mts', import.meta.resolve('e2b'))
  const source = ts.createSourceFile('e2b.ts', readFileSync(file, 'utf8'), ts.ScriptTarget.Latest)
  const methods = new Set()
  for (const declaration of source.statements) {
    const name = declaration.name?.text
    if (ts.isFunctionDeclaration(declaration) && name in e2b) methods.add(`e2b.${name}`)
    if (!ts.isClassDeclaration(declaration) || PLUMBING.test(name)) continue
    for (const member of declaration.members.filter(ts.isMethodDeclaration)) {
      const flags = ts.getCombinedModifierFlags(member)
      if (flags & (ts.ModifierFlags.NonPublicAccessibilityModifier | ts.ModifierFlags.Abstract)) continue
      const prefix = flags & ts.ModifierFlags.Static ? 'static ' : ''
      methods.add(`${prefix}${TITLES[name] ?? name}.${member.name.text}`)
    }
  }
  return methods
}

function hold(value) {
  if (Array.isArray(value)) return value.map(hold)
  const isClass = typeof value === 'function'
  const name = isClass ? value.name : value?.constructor?.name
  const title = TITLES[name] ?? name
  return titles.has(title) ? drive(value, isClass ? `static ${title}` : title) : value
}

function drive(target, title) {
  const call = (method, work) => {
    called.add(method)
    const finish = (result) => (returned.add(method), hold(result))
    const result = work()
    return result instanceof Promise ? result.then(finish) : finish(result)
  }
  const proxy = new Proxy((...parameters) => hold(target(...parameters)), {
    get(_, name) {
      const value = target[name]
      if (typeof value !== 'function') return hold(value)
      const bare = (parameter) => targets.get(parameter) ?? parameter
      return (...parameters) => call(`${title}.${String(name)}`, () => target[name](...parameters.map(bare)))
    },
  })
  targets.set(proxy, target)
  return proxy
}

export const sdk = drive(e2b, 'e2b')
export const [Sandbox, Template, Secret, Volume] = [e2b.Sandbox, e2b.Template, e2b.Secret, e2b.Volume].map(hold)
