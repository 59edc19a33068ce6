// A service under examples/policies/serve.toml: `node app.js`, with `tower-quota serve` at QUOTA_URL.

import { setTimeout } from "node:timers/promises";
import express from "express";
import { quota } from "./quota.js";

const app = express();
// Behind a proxy that asks the service itself, set BARE.
if (!process.env.BARE) app.use(quota({ url: process.env.QUOTA_URL, failOpen: "FAIL_OPEN" in process.env }));

app.get("/", (_, res) => res.send("hello"));

app.post("/login", express.text({ type: () => true }), (req, res) => {
  res.sendStatus(req.body === "open sesame" ? 200 : 401);
});

app.get("/complete", async (_, res) => {
  for (let count = 1; count <= 15 && !res.closed && !res.locals.spent; count++) {
    res.locals.cost = { tokens: count };
    res.write("word ");
    await setTimeout(100);
  }
  res.end();
});

app.listen(Number(process.env.PORT ?? 3000), "127.0.0.1");
