// Answering what a guarded command asks for.

import assert from "node:assert/strict";
import { api, button, confirm, expectSoundPage, guard, MARKUP, postern, see, signIn, story, visit } from "./support.js";

const TEAM = "{default: ask, allow: [api.example.test], ask: [{host: api.example.test, methods: [POST]}]}";
let page, agent;

await story({
  async "a waiting call is approved, and goes on"() {
    await api("PUT", "/policies/team", TEAM);
    agent = await guard("agent", "--policy", "team");
    page = await signIn();
    await visit(page, "requests");
    await see(page, "Nothing waits for an answer");
    const calling = agent.get("https://docs.example.test/");
    await see(page, "docs.example.test:443");
    await button(page, "Approve").click();
    await page.getByLabel("For how long").selectOption("600");
    await confirm(page, "Approve");
    assert.equal(await calling, "hello from docs.example.test");
    assert.ok((await api("GET", "/sandboxes/agent/grants"))[0].until);
  },

  async "a guest's text stays text, and it reads the reason of a rejection"() {
    const calling = agent.get(`https://api.example.test/ -d '${MARKUP}' | tr -d '\\n'`);
    await see(page, MARKUP);
    await page.setViewportSize({ width: 375, height: 700 });
    await expectSoundPage(page);
    await button(page, "Reject").click();
    await page.getByLabel("Reason").fill("not today");
    await confirm(page, "Reject");
    assert.match(await calling, /not today/);
    await see(page, "Nothing waits for an answer");
  },

  async "a key without the scope can look, and not answer"() {
    await agent.get(`http://postern.internal/requests -d '{"target": "files.example.test", "reason": "to read the plan"}'`);
    page = await signIn(await postern("key", "create", "--scope", "read"));
    await visit(page, "requests");
    await see(page, "to read the plan");
    assert.ok(await button(page, "Approve").isDisabled());
  },
});
