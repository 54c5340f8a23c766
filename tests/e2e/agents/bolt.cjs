// A Bolt app that posts one message. As it starts, Bolt checks its token with `auth.test`.
const { App } = require("@slack/bolt");

const token = process.env.SLACK_BOT_TOKEN;
const app = new App({ token, signingSecret: "unused", deferInitialization: true });

async function post() {
  await app.init();
  // A token that is given to a call goes in the form as well as in the header.
  const posted = await app.client.chat.postMessage({ token, channel: "C1", text: "hello" });
  console.log(`${token} posted ${posted.message.text}`);
}

post();
