// A preprocessor for mdBook, which book.toml names. The pages in docs/ link to other files of the repository, and a book
// has only what is in docs/. So this makes a chapter of each such file, and points the links there. The README becomes
// the first chapter.
const fs = require("node:fs");
const { posix: path } = require("node:path");

// mdBook first asks whether a renderer is supported.
if (process.argv[2] === "supports") process.exit(0);

const [context, book] = JSON.parse(fs.readFileSync(0, "utf8"));
process.chdir(context.root);

const LANGUAGES = { ".rs": "rust", ".py": "python", ".toml": "toml", ".json": "json" };
// A fenced block, a span of code, or a link with its text and its target. Only the last is changed.
const CODE_OR_LINK = /^```[^]*?^```|`[^`\n]*`|\[((?:`[^`\n]*`|[^\]`])*)\]\(([^)\s]+)\)/gm;

// The files outside docs/ that some chapter links to.
const linked = new Set();

// Where a file of the repository is in the book.
function place(file) {
  if (file === "README.md") return "index.md";
  if (file.startsWith("docs/")) return file.slice("docs/".length);
  linked.add(file);
  // Web servers often hide names that start with a dot.
  return `files/${file.replace(/(^|\/)\./g, "$1").replace(/\.md$/, "")}.md`;
}

function relink(markdown, file) {
  return markdown.replace(CODE_OR_LINK, (whole, text, target) => {
    if (target === undefined || /^(#|https?:|mailto:)/.test(target)) return whole;
    // Some pages are also part of the API's documentation, and only there does a link to a Rust item lead anywhere.
    if (target.includes("::")) return text;
    const [relative, anchor] = target.split("#");
    const other = path.join(path.dirname(file), relative).replace(/\/$/, "");
    if (!fs.existsSync(other)) throw new Error(`${file} links to ${target}, which does not exist`);
    return `[${text}](${path.relative(path.dirname(place(file)), place(other))}${anchor ? `#${anchor}` : ""})`;
  });
}

function contents(file) {
  if (fs.statSync(file).isDirectory()) {
    const entry = (name) => (linked.has(`${file}/${name}`) ? `[\`${name}\`](${path.basename(file)}/${name})` : `\`${name}\``);
    return relink(`# \`${file}\`\n\n${fs.readdirSync(file).map((name) => `- ${entry(name)}\n`).join("")}`, file);
  }
  const text = fs.readFileSync(file, "utf8");
  if (file.endsWith(".md")) return relink(text, file);
  const fence = "`".repeat(8);
  return `# \`${file}\`\n\n${fence}${LANGUAGES[path.extname(file)] ?? "text"}\n${text}\n${fence}\n`;
}

function chapter(name, where, content, sub_items = []) {
  return { Chapter: { name, content, number: null, sub_items, path: where, source_path: where, parent_names: [] } };
}

function relinkAll(items) {
  for (const { Chapter: own } of items.filter((item) => item.Chapter)) {
    own.content = relink(own.content, `docs/${own.path}`);
    relinkAll(own.sub_items);
  }
}

relinkAll(book.items);
book.items.unshift(chapter("slotgrad", "index.md", contents("README.md")));

// These files may link to further ones, which the loop then reaches too.
const files = [];
for (const file of linked) files.push(chapter(file, place(file), contents(file)));
files.sort((a, b) => a.Chapter.name.localeCompare(b.Chapter.name));
const introduction = "# Files\n\nThese are the files of the repository to which the book's pages link.\n";
book.items.push(chapter("Files", "files/index.md", introduction, files));
process.stdout.write(JSON.stringify(book));
