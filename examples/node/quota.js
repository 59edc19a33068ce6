// Express middleware for `tower-quota serve`. Copy it, and add it after your authentication.
//
// It sends the `identity`, `limits` and `cost` that it finds in `res.locals.quota`. A handler sets
// `res.locals.cost`, such as `{ tokens: 120 }`, to its price so far; it is reported each second and at the end.
// `res.locals.spent` then says whether a stream should stop. A handler outlives a caller who hangs up, so its slots
// are held until it calls `res.end()`, or for 30 s more.
//
// While the service is down, every request gets a 503, or with `failOpen` goes through unlimited. A request that
// cannot be settled keeps what it has been charged.

/** @typedef {{ admitted: boolean, headers: Record<string, string>, status: number, body: object, permit?: string, spent?: boolean }} Decision */

/** @type {(options?: { url?: string, failOpen?: boolean }) => import("express").RequestHandler} */
export function quota({ url = "http://127.0.0.1:8429", failOpen = false } = {}) {
  const headers = { "content-type": "application/json", "tower-quota-token": process.env.TOWER_QUOTA_TOKEN ?? "" };
  /** @type {Set<Promise<unknown>>} */
  const settling = new Set();

  /** @type {(endpoint: string, fields: object) => Promise<Decision>} */
  async function call(endpoint, fields) {
    let admitted = failOpen;
    try {
      // The timeout has to outlast `max_wait`.
      const request = { method: "POST", headers, body: JSON.stringify(fields), signal: AbortSignal.timeout(10_000) };
      const answer = await fetch(`${url}/v1/${endpoint}`, request);
      if (answer.ok) return /** @type {Decision} */ (await answer.json());
      // A request that the service cannot read must not be a way around it.
      admitted &&= answer.status >= 500;
      console.error("tower-quota:", await answer.text());
    } catch (error) {
      console.error("tower-quota:", error);
    }
    return { admitted, headers: {}, status: 503, body: { status: 503, reason: "limiter-unavailable" } };
  }

  return async (req, res, next) => {
    const decode = (/** @type {string} */ line) => Buffer.from(line, "latin1").toString();
    const lines = Object.entries(req.headersDistinct).map(([name, values]) => [name, values?.map(decode)]);
    const request = { method: req.method, path: req.originalUrl, ip: req.socket.remoteAddress };
    // So that a caller's next request finds its slot free.
    await Promise.all(settling);
    const decision = await call("admit", { ...request, headers: Object.fromEntries(lines), ...res.locals.quota });
    res.set(decision.headers);
    if (!decision.admitted) return res.status(decision.status).json(decision.body);
    const { permit } = decision;
    if (!permit) return next();
    if (res.closed) return call("settle", { permit, status: null });

    const progress = () => (res.headersSent ? { status: res.statusCode, cost: res.locals.cost } : {});
    const renewing = setInterval(async () => {
      res.locals.spent = (await call("renew", { permit, ...progress() })).spent;
    }, 1000);
    let isSettled = false;
    const settle = (/** @type {number | null} */ status) => {
      if (isSettled) return;
      isSettled = true;
      clearInterval(renewing);
      /** @type {Promise<unknown>} */
      const settled = call("settle", { permit, status, cost: res.locals.cost }).then(() => settling.delete(settled));
      settling.add(settled);
    };
    const end = res.end;
    res.end = (/** @type {unknown[]} */ ...last) => {
      settle(res.statusCode);
      return Reflect.apply(end, res, last);
    };
    res.on("close", () => isSettled || setTimeout(() => settle(res.headersSent ? res.statusCode : null), 30_000));
    next();
  };
}
