// A small application on 127.0.0.1:3000 and [::1]:8080, which remembers the paths it was asked for.

import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";

const CACHED = { "cache-control": "max-age=600", "access-control-allow-origin": "*" };
const PAGE = `<!doctype html><body><h1>App</h1><script src="/app.js"></script>
  <img src="/logo.svg" onload="document.body.dataset.image = 'loaded'">`;
const WORKBOX = ["core", "routing", "strategies", "precaching"].map((name) => `workbox-${name}`);
/** What Workbox generates for a single-page application. */
const WORKER = `importScripts(...${JSON.stringify(WORKBOX)}.map((name) => "/library?" + name));
  workbox.core.clientsClaim();
  workbox.precaching.precacheAndRoute([{ url: "/shell", revision: "1" }]);
  workbox.routing.registerRoute(new workbox.routing.NavigationRoute(workbox.precaching.createHandlerBoundToURL("/shell")))
  // No line break ends this`;
const seen = [];

function answer(request, response) {
  seen.push(request.url);
  const send = (type, body, headers) => response.writeHead(200, { "content-type": type, ...headers }).end(body);
  const { pathname, searchParams } = new URL(request.url, "http://app");
  switch (pathname) {
    case "/app.js":
      return send("text/javascript", "document.body.dataset.script = 'ran'", CACHED);
    case "/logo.svg":
      return send("image/svg+xml", '<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>', CACHED);
    case "/worker.js":
      return send("text/javascript", WORKER, { "content-length": WORKER.length });
    case "/library": {
      const name = WORKBOX.find((it) => searchParams.has(it));
      return send("text/javascript", readFileSync(new URL(`../../node_modules/${name}/build/${name}.prod.js`, import.meta.url)));
    }
    case "/seen":
      return send("application/json", JSON.stringify(seen));
    case "/headers":
      return send("application/json", JSON.stringify(request.headers));
    case "/respond-with":
      return send("text/plain", "done", Object.fromEntries(searchParams));
    default:
      return send("text/html", PAGE);
  }
}

function greet(request, socket) {
  seen.push(request.url);
  const key = `${request.headers["sec-websocket-key"]}258EAFA5-E914-47DA-95CA-C5AB0DC85B11`;
  const accept = createHash("sha1").update(key).digest("base64");
  socket.on("error", () => {});
  socket.write(`HTTP/1.1 101 \r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: ${accept}\r\n\r\n`);
  socket.write(Buffer.from("\x81\x02hi", "latin1"));
}

for (const [port, address] of [[3000, "127.0.0.1"], [8080, "::1"]]) {
  await new Promise((listening) => createServer(answer).on("upgrade", greet).listen(port, address, listening));
}
console.log("listening");
