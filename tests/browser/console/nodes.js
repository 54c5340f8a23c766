// The console on the node `ash`, while `birch` has the guarded command `caller`.

import assert from "node:assert/strict";
import { button, confirm, expectSoundPage, postern, see, signIn, story } from "./support.js";

let page;

await story({
  async "another node's sandbox is listed and shown"() {
    page = await signIn();
    await see(page, "on birch");
    await page.getByRole("link", { name: "caller" }).click();
    await see(page.getByRole("region", { name: "Details" }), "birch");
  },

  async "an admin drains a node"() {
    await page.getByRole("link", { name: "Nodes" }).click();
    const row = page.getByRole("row").filter({ hasText: "birch" });
    await button(row, "Drain").click();
    await confirm(page, "Drain");
    await see(row, "draining");
    await expectSoundPage(page);
  },

  async "another key is not offered the nodes"() {
    const other = await signIn(await postern("key", "create", "--scope", "read"));
    await see(other, "on birch");
    assert.equal(await other.getByRole("link", { name: "Nodes" }).count(), 0);
  },
});
