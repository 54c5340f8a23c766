// Chromium drops the requests under way when it reloads its own settings, soon after its start.

/** Has `page.goto` try once more after such a drop. */
export function outlastReloads(page) {
  const goto = page.goto.bind(page);
  page.goto = async (url, options) => {
    try {
      return await goto(url, options);
    } catch (error) {
      if (!/ERR_(CERT_VERIFIER|CERT_DATABASE|NETWORK)_CHANGED/.test(error.message)) throw error;
      await page.waitForTimeout(1000);
      return goto(url, options);
    }
  };
  return page;
}
