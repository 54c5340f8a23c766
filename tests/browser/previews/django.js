// Signs in to Django's admin site on each of the given ports of the sandbox `django`, and changes a row.

import { browse, postern } from "./support.js";

await browse(async (page) => {
  for (const port of process.argv.slice(2)) {
    await page.goto(await postern("url", "django", port, "--path", "/admin/auth/group/add/"));
    await page.getByLabel("Username").fill("ann");
    await page.getByLabel("Password").fill("made-up");
    await page.getByRole("button", { name: "Log in" }).click();
    await page.locator("#id_name").fill(`On ${port}`);
    await page.getByRole("button", { name: "Save", exact: true }).click();
    await page.getByText("was added successfully").waitFor();
  }
});
