// Reads the book that mdBook built, in a browser. `.ci/book` runs it.
const assert = require("node:assert/strict");
const fs = require("node:fs");
const path = require("node:path");
const { after, afterEach, before, test } = require("node:test");
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

const url = (file) => pathToFileURL(path.join(process.env.BOOK, file)).href;
const isChapter = (file) => file.endsWith(".html") && !["404.html", "print.html", "toc.html"].includes(file);
const chapters = fs.readdirSync(process.env.BOOK, { recursive: true }).filter(isChapter);

let browser, page;
const faults = [];
before(async () => {
  browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-gpu"] });
  page = await browser.newPage({ viewport: { width: 1300, height: 1000 } });
  page.on("pageerror", (error) => faults.push(`${page.url()}: ${error.message}`));
  page.on("console", (message) => message.type() === "error" && faults.push(`${page.url()}: ${message.text()}`));
  // The book must work without a network.
  await page.route(/^https?:/, (route) => faults.push(`${page.url()} needs ${route.request().url()}`) && route.abort());
});
afterEach(() => assert.deepEqual(faults.splice(0), []));
after(() => browser.close());

test("each link leads to a page and a heading that exist", async () => {
  const [places, links] = [new Set(), []];
  await page.goto(url("index.html"));
  for (const file of chapters) {
    const found = await page.evaluate((html) => {
      const all = (selector) => [...new DOMParser().parseFromString(html, "text/html").querySelectorAll(selector)];
      return { ids: all("main [id]").map((own) => own.id), targets: all("main a[href]").map((own) => own.getAttribute("href")) };
    }, fs.readFileSync(path.join(process.env.BOOK, file), "utf8"));
    ["", ...found.ids.map((id) => `#${id}`)].forEach((anchor) => places.add(new URL(anchor, url(file)).href));
    links.push(...found.targets.filter((target) => !/^(https?|mailto):/.test(target)).map((target) => [file, target]));
  }
  assert.ok(links.length > chapters.length);
  assert.deepEqual(links.filter(([file, target]) => !places.has(new URL(target, url(file)).href)), []);
});

test("each page opens, and each lesson shows its picture", async () => {
  const lessons = chapters.filter((file) => /^course\/\d/.test(file));
  assert.equal(lessons.length, fs.readdirSync("docs/course/pictures").length);
  for (const file of chapters.filter((file) => !file.startsWith("files/"))) {
    await page.goto(url(file));
    assert.ok(await page.locator("main h1").first().isVisible(), `${file} has no heading`);
    const widths = await page.$$eval("main img", (all) => all.map((picture) => picture.naturalWidth));
    assert.ok(!widths.includes(0) && (widths.length > 0 || !lessons.includes(file)), `${file} lacks a picture`);
  }
});

test("the hidden lines of the manual's listings are hidden", async () => {
  const hasHiddenLines = (file) => /^```rust.*\n(?:(?!```).*\n)*?# /m.test(fs.readFileSync(`docs/${file}`, "utf8"));
  const pages = fs.readdirSync("docs").filter((file) => file.endsWith(".md") && hasHiddenLines(file));
  assert.ok(pages.length > 0);
  for (const file of pages) {
    await page.goto(url(file.replace(/md$/, "html")));
    const listings = await page.$$eval("code.language-rust", (all) => all.map((own) => [own.innerText, own.textContent]));
    assert.ok(listings.some(([shown, whole]) => shown.length < whole.length), `${file} hides nothing`);
    listings.forEach(([shown]) => assert.doesNotMatch(shown, /^\s*# /m, file));
  }
});

test("a lesson leads to its answers and to its program", async () => {
  for (const [link, text] of [["answers", "01a_broadcast"], ["line.rs", "pub fn run()"]]) {
    await page.goto(url("course/01_line.html"));
    await page.locator("main").getByRole("link", { name: link, exact: true }).click();
    await page.locator("main", { hasText: text }).waitFor();
  }
});

test("a search finds the course and the manual, and gives away no answer", async () => {
  for (const [words, wanted] of [["overfitting", "course/05_overfitting.html"], ["safetensors", "checkpoints.html"]]) {
    await page.goto(url("index.html"));
    await page.locator("#mdbook-search-toggle").click();
    await page.locator("#mdbook-searchbar").pressSequentially(words);
    const result = page.locator(`#mdbook-searchresults a[href^="${wanted}"]`).first();
    await page.locator("#mdbook-searchresults-header", { hasText: words }).waitFor();
    assert.equal(await page.locator('#mdbook-searchresults a[href*="answers/"]').count(), 0);
    await result.click();
    await page.waitForURL((own) => own.pathname.endsWith(wanted));
    await page.locator("main mark:visible").first().waitFor();
  }
});
