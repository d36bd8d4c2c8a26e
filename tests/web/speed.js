// For the benchmark: the milliseconds that the page takes to open, and to answer a key.

import { pathToFileURL } from "node:url";
import { browse, file } from "./browser.js";

await browse(async (page) => {
  await page.goto(pathToFileURL(file).href);
  await page.waitForSelector("#code .row");
  const times = await page.evaluate(async () => {
    const opened = performance.now();
    const median = async (id, keys) => {
      const times = [];
      for (let turn = 0; turn < 21; turn++) {
        let started;
        requestAnimationFrame(() => (started = performance.now()));
        document.getElementById(id).dispatchEvent(new KeyboardEvent("keydown", { key: keys[turn % keys.length] }));
        await new Promise(requestAnimationFrame);
        times.push(performance.now() - started);
      }
      return times.sort((a, b) => a - b)[10];
    };
    return [opened, await median("lanes", ["+", "-"]), await median("functions", ["ArrowDown"])];
  });
  console.log(times.map(Math.round).join(", "));
});
