#!/usr/bin/env node
// npm's solc behind the two flags of the native compiler that py-solc-x, forge and slither use.
const fs = require("node:fs");
const path = require("node:path");
const solc = require("solc");

function read(name) {
  const places = [path.resolve(__dirname, name), path.resolve(__dirname, "node_modules", name)];
  const found = places.find((place) => fs.existsSync(place));
  return found ? { contents: fs.readFileSync(found, "utf8") } : { error: `No file ${name}` };
}

// Never call process.exit here: it cuts piped output short.
if (process.argv.includes("--version")) {
  console.log(`solc, the solidity compiler commandline interface\nVersion: ${solc.version()}`);
} else if (process.argv.includes("--standard-json")) {
  process.stdout.write(solc.compile(fs.readFileSync(0, "utf8"), { import: read }));
} else {
  console.error("Give --version or --standard-json.");
  process.exitCode = 2;
}
