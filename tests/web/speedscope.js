// Opens an export in the speedscope of its npm package, and compares its table with a report.

import assert from "node:assert/strict";
import { browse, expected, file } from "./browser.js";

await browse(async (page) => {
  await page.goto(new URL("node_modules/speedscope/dist/release/index.html", import.meta.url).href);
  await page.setInputFiles("input[type=file]", file);
  await page.getByText("Sandwich").click();
  await page.locator("tr:has(td):visible").first().waitFor();
  const rows = await page
    .locator("tr:has(td):visible")
    .evaluateAll((all) => all.map((row) => [...row.cells].map((cell) => cell.textContent)));
  const count = (text) => parseInt(text.replaceAll(",", ""));
  assert.equal(
    rows.reduce((sum, row) => sum + count(row[1]), 0),
    expected.samples,
  );
  const { name, total } = expected.rows[0];
  assert.ok(
    rows.some((row) => row[2] === name && count(row[0]) === total),
    JSON.stringify(rows),
  );
});
