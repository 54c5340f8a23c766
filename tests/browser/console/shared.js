// Volumes and private networks.

import assert from "node:assert/strict";
import { button, confirm, expectSoundPage, guard, MARKUP, postern, screenshot, see, signIn, story, visit } from "./support.js";

const PLACE = `/${MARKUP.replaceAll("/", "")}`;
let page;

await story({
  async "a volume shows what it holds and who mounts it"() {
    for (const name of ["data", "spare"]) await postern("volume", "create", name, "--size", "1G");
    const worker = await guard("worker", "--volume", `data:${PLACE}`, "--network", "shop");
    await worker.run(`head -c 3M /dev/zero >'${PLACE}/file'`);
    page = await signIn();
    await page.getByRole("link", { name: "Volumes" }).click();
    const row = page.getByRole("row").filter({ hasText: "data" });
    await see(row, /^3(\.0)? MiB of 1(\.0)? GiB$/);
    await see(row, PLACE);
    await expectSoundPage(page);
    await screenshot(page, "volumes");
    await row.getByRole("link", { name: "worker" }).click();
    await see(page.getByRole("region", { name: "Details" }), PLACE);
  },

  async "a network lists its members"() {
    await page.getByRole("link", { name: "shop" }).click();
    await see(page.getByRole("row").filter({ hasText: "shop" }), "worker.postern.internal");
    await expectSoundPage(page);
    await screenshot(page, "peers");
  },

  async "both fit a phone"() {
    await page.setViewportSize({ width: 375, height: 700 });
    await expectSoundPage(page);
    await visit(page, "volumes");
    await see(page, "spare");
    await expectSoundPage(page);
    await screenshot(page, "volumes-phone");
  },

  async "a volume that nobody mounts is deleted"() {
    await button(page.getByRole("row").filter({ hasText: "spare" }), /Delete/).click();
    await confirm(page, "Delete");
    assert.deepEqual(JSON.parse(await postern("volume", "ls", "--json")).map((each) => each.name), ["data"]);
  },
});
