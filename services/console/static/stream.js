// Server-sent events, read with fetch because EventSource cannot send a token.

import { connection, request } from "./api.js";

const SILENCE_MS = 35_000;

/**
 * Follow the log from the position that `start` gives. After a lost connection it goes on exactly where it was.
 * A browser allows six connections to a server, so a hidden tab gives up its own, and later calls `start` again.
 */
export async function follow(query, start, take, signal) {
  let position, generation, attempt;
  let failures = 0;
  const pause = () => {
    if (document.hidden) attempt?.abort();
  };
  document.addEventListener("visibilitychange", pause, { signal });
  signal.addEventListener("abort", () => attempt?.abort());
  while (!signal.aborted) {
    if (document.hidden) {
      position = generation = undefined;
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true, signal }));
      continue;
    }
    attempt = new AbortController();
    let watchdog;
    try {
      position ??= await start();
      const options = { signal: attempt.signal, headers: { "Last-Event-ID": position } };
      const response = await request("events", { ...query, generation }, options);
      generation = response.headers.get("Annalis-Generation");
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = ""; ; ) {
        clearTimeout(watchdog);
        watchdog = setTimeout(() => attempt.abort(), SILENCE_MS);
        const { value, done } = await reader.read();
        if (done) break;
        const frames = (rest + value).split("\n\n");
        rest = frames.pop();
        for (const frame of frames) {
          if (frame.startsWith("event: problem")) throw Object.assign(new Error(frame), { status: 410 });
          failures = 0;
          if (!frame.startsWith("id: ")) continue;
          const event = JSON.parse(frame.slice(frame.indexOf("data: ") + 6));
          position = event.position;
          take(event);
        }
      }
    } catch (error) {
      if ([409, 410, 422].includes(error.status)) position = generation = undefined; // That position is no use any more.
      if (!error.status && !signal.aborted && !document.hidden) connection.dispatchEvent(new Event("lost"));
    }
    clearTimeout(watchdog);
    attempt.abort();
    await new Promise((resolve) => setTimeout(resolve, Math.min(250 * 2 ** failures++, 5000)));
  }
}
