// Reads what pictures.rs drew with the programs that users have. `.ci/pictures` runs it.
const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const fs = require("node:fs");
const path = require("node:path");
const { after, before, test } = require("node:test");
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

const at = (file) => path.resolve(process.env.TARGET, "tmp/pictures", file);
const read = (file) => fs.readFileSync(at(file), "utf8");
const titles = JSON.parse(read("names.json")).map((name) => `${name}/linear`);

let browser, context;
before(async () => {
  browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-gpu"] });
  context = await browser.newContext({ viewport: { width: 1400, height: 1100 } });
});
after(() => browser.close());

// Runs `check` on a file in a new tab, which must raise no error, run no name, and ask for no other file.
async function visit(file, check) {
  const page = await context.newPage();
  const [url, faults] = [pathToFileURL(at(file)).href, []];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => message.type() === "error" && faults.push(message.text()));
  await page.route((other) => other.href !== url, (route) => faults.push(route.request().url()) && route.abort());
  await page.goto(url);
  assert.equal(await page.locator("parsererror").count(), 0);
  await check(page);
  assert.deepEqual([faults, await page.evaluate(() => window.ran)], [[], undefined]);
  await page.screenshot({ path: at(`${file}.png`) });
  await page.close();
}

const texts = (page, selector) => page.$$eval(selector, (all) => all.map((own) => own.textContent.replaceAll("\u00a0", " ")));
const assertTitles = (found) => assert.deepEqual(titles.filter((title) => !found.includes(title)), [], found.join("\n"));

test("the manual shows a current diagram", () => {
  const words = (svg) => String(svg).match(/>[^<]*<\/text>/g).sort();
  const [kept, drawn] = [fs.readFileSync("docs/diagram.svg"), execFileSync("dot", ["-Tsvg", at("small.dot")])];
  assert.deepEqual(words(kept), words(drawn), `run dot -Tsvg ${at("small.dot")} -o docs/diagram.svg`);
});

for (const name of ["small", "part", "folded", "names", "varied"]) {
  const cards = read(`${name}.mmd`).match(/^ {2}style /gm).length;

  test(`Graphviz draws ${name}`, async () => {
    execFileSync("dot", ["-Tsvg", "-O", at(`${name}.dot`)]);
    await visit(`${name}.dot.svg`, async (page) => {
      assert.equal(await page.locator("g.node").count(), cards);
      if (name === "names") assertTitles(await texts(page, "g.node text"));
      const places = await page.$$eval("g.node", (all) => Object.fromEntries(all.map((node) => {
        const { x, y, width, height } = node.getBBox();
        return [node.firstElementChild.textContent, { left: x, right: x + width, middle: y + height / 2 }];
      })));
      for (const [id, backward] of Object.entries(places).filter(([id]) => id[0] === "b" && ["small", "folded"].includes(name))) {
        const forward = places[`f${id.slice(1)}`];
        assert(forward.right < backward.left && Math.abs(forward.middle - backward.middle) < 2, `${id} is not beside its forward`);
      }
    });
  });

  test(`Mermaid draws ${name}`, async () => {
    fs.writeFileSync(at(`${name}.mmd.html`), "<!doctype html><meta charset=utf-8><body></body>");
    await visit(`${name}.mmd.html`, async (page) => {
      await page.addScriptTag({ path: require.resolve("mermaid/dist/mermaid.min.js") });
      await page.evaluate(async (chart) => {
        // The loose level does not clean labels, so the chart's own escapes are what is tested.
        mermaid.initialize({ startOnLoad: false, securityLevel: "loose" });
        document.body.innerHTML = (await mermaid.render("chart", chart)).svg;
      }, read(`${name}.mmd`));
      assert.equal(await page.locator("g.node").count(), cards);
      if (name === "names") assertTitles(await texts(page, "g.node b"));
      const heads = await page.$$eval("path.flowchart-link", (all) => all.map((arrow) =>
        ["markerStart", "markerEnd"].filter((end) => getComputedStyle(arrow)[end] !== "none").length));
      assert(heads.length > 0 && heads.every((count) => count === 1), "each arrow has one head");
      if (name === "folded") assert(await page.$eval("svg", (chart) => chart.viewBox.baseVal.width < 1400), "it has drifted sideways");
    });
  });
}

for (const name of ["arena", "deep", "names"]) {
  test(`the arena of ${name} is an SVG whose labels lie inside it`, () => visit(`${name}.svg`, async (page) => {
    const outside = await page.$$eval("text", (all) => all.filter((text) => {
      const [own, whole] = [text, document.documentElement].map((shape) => shape.getBoundingClientRect());
      return own.left < whole.left || own.right > whole.right || own.top < whole.top || own.bottom > whole.bottom;
    }).length);
    assert.equal(outside, 0);
    if (name === "names") assertTitles((await texts(page, "title")).map((title) => title.split(".y: ")[0]));
  }));
}

test("choosing a layer shows its signature, sizes, values, gradients, time and memory", () => visit("step.html", async (page) => {
  await page.getByRole("button", { name: "dropout" }).click();
  assert.equal(await page.innerText("h2"), "dropout");
  await page.keyboard.press("ArrowDown");
  assert.equal(await page.innerText("h2"), "out/linear");
  const outlined = await page.locator("#arena .chosen").first().elementHandle();

  await page.getByRole("button", { name: "fc/linear" }).click();
  assert.deepEqual(await texts(page, "#signature tr.saved"), ["xread", "xread"]);
  assert.match(await page.innerText("#signature"), /weight\.grad\s+add/);
  const weight = page.locator("#tensors tr", { hasText: "fc.weight" });
  assert.match(await weight.innerText(), /f32 \(Feature=32, Feature=16\)/);
  const shown = (await weight.locator("td").last().innerText()).match(/rms +(\S+)/)[1];
  assert(Math.abs(shown / JSON.parse(read("step.json")).rms - 1) < 0.01, `the gradient's rms is not ${shown}`);
  assert.equal(await weight.locator("td").nth(1).locator("rect").count(), 8 * 16);
  assert.match(await page.innerText("#time"), /forward\s+[\d.]+ [µm]s[^]*backward[^]*update/);
  assert.match(await page.innerText("#memory"), /3 KiB/);
  assert.match(await page.innerText("#layer"), /Fused with relu/);

  await outlined.click();
  assert.equal(await page.innerText("h2"), "out/linear");
  await page.locator("#overview rect").first().click();
  assert.equal(await page.innerText("h2"), "fc/linear");
}));

test("a layer is found among hundreds", () => visit("deep.html", async (page) => {
  await page.fill("#filter", "H57.");
  assert.deepEqual(await texts(page, "#layers button:not([hidden])"), ["h57.norm/layer_norm", "h57.up/linear", "h57.down/linear"]);
  await page.click("#layers button:not([hidden])");
  await page.fill("#filter", "");
  assert.equal(await page.innerText("h2"), "h57.norm/layer_norm");
}));

test("a step that is not finite opens at the layer where that began", () => visit("broken.html", async (page) => {
  assert.equal(await page.innerText("h2"), "log");
  assert.match(await page.getByRole("alert").innerText(), /NaN/);
}));

test("every kind of layer can be chosen", () => visit("varied.html", async (page) => {
  const shown = await page.$$eval("#layers button", (all) => all.map((button) => {
    button.click();
    return [button.textContent, document.querySelector("h2").textContent, document.querySelector("main").innerHTML];
  }));
  for (const [name, heading, html] of shown) assert(name === heading && !/NaN|undefined|Infinity/.test(html), name);
  await page.getByRole("button", { name: "rnn/lstm" }).click();
}));

test("names stay text in the report", () => visit("names.html", async (page) => {
  for (const [index, title] of titles.entries()) {
    await page.locator("#layers button").nth(index).click();
    assert.equal(await page.textContent("h2"), title);
  }
  assert.deepEqual([await page.locator("script").count(), await page.locator("img").count()], [2, 0]);
}));

test("rustdoc shows the tasks that the library infers for each operator", () => {
  const folder = path.join(process.env.TARGET, "oldest/doc/slotgrad");
  const pages = fs.readdirSync(folder, { recursive: true }).filter((file) => /(struct|enum)\.\w+\.html$/.test(file));
  const blocks = pages.flatMap((file) => [...fs.readFileSync(path.join(folder, file), "utf8").matchAll(/<code>(\w+\.forward\([^<]*)</g)]);
  const squeeze = (text) => text.replace(/\s/g, "");
  // The other operators are private, so they have no page.
  const isPublic = (tasks) => /^(linear|relu|read_state|sgd|adam|adamw|adagrad|rmsprop)\./.test(tasks[0]);
  const inferred = JSON.parse(read("signatures.json")).filter(isPublic).map((tasks) => squeeze(tasks.join("")));
  assert(inferred.length > 0);
  assert.deepEqual(blocks.map((block) => squeeze(block[1])).sort(), inferred.sort());
});
