// Runs a check in headless Chromium, and fails on any error or dialog, and any request but for a file.

import assert from "node:assert/strict";
import { existsSync, readFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { chromium } from "playwright-core";

export const file = process.argv[2];
export const expected = JSON.parse(readFileSync(process.argv[3], "utf8"));

export async function browse(check) {
  const onPath = process.env.PATH.split(delimiter).map((folder) => join(folder, "chromium"));
  const browser = await chromium.launch({
    executablePath: process.env.CHROMIUM ?? onPath.find(existsSync),
    args: ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"],
  });
  try {
    const page = await browser.newPage({ viewport: { width: 1440, height: 900 } });
    const [problems, requests] = [[], []];
    page.on("pageerror", (error) => problems.push(error.stack));
    page.on("console", (message) => message.type() === "error" && problems.push(message.text()));
    page.on("dialog", (dialog) => problems.push(dialog.message()) && dialog.dismiss());
    page.on("request", (request) => requests.push(request.url()));
    await page.route(/^https?:/, (route) => route.abort());
    await check(page, requests).finally(() => assert.deepEqual(problems, []));
  } finally {
    await browser.close();
  }
}
