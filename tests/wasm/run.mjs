// @ts-check
// Runs the module on the checkpoint that the native tests also predict with: `node run.mjs MODULE.wasm`.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

const { instance } = await WebAssembly.instantiate(readFileSync(process.argv[2]));
const { memory, shared_bytes, predict_shared } = /** @type {any} */ (instance.exports);

/** @type {(model: Uint8Array, features: number[]) => string} */
function predict(model, features) {
  const given = Buffer.concat([model, new Uint8Array(Float32Array.from(features).buffer)]);
  const start = shared_bytes(given.length);
  new Uint8Array(memory.buffer).set(given, start);
  const length = predict_shared(model.length);
  const result = shared_bytes(length);
  return Buffer.from(memory.buffer, result, length).toString();
}

const model = readFileSync(new URL("../training/fixtures/checkpoint-format-1.safetensors", import.meta.url));
const said = predict(model, [1, -2, 1, -2]);
assert.match(said, /^\[/);
const [logits, expected] = [JSON.parse(said), [-0.6235078, 0.046007782, -0.6235078, 0.046007782]];
assert.equal(logits.length, expected.length);
expected.forEach((value, at) => assert.ok(Math.abs(logits[at] - value) < 1e-5, said));
assert.match(predict(model.subarray(0, 500), [1, -2]), /damaged or truncated/);
console.log(`a saved model predicts ${said} in WebAssembly`);
