// Usage: node run_on_web.mjs CASES.json, in a directory with onnxruntime-web. Prints each case's outputs or error.
import { readFile } from "node:fs/promises";
import { createRequire } from "node:module";

const ort = createRequire(`${process.cwd()}/`)("onnxruntime-web");
const arrays = { float32: (data) => Float32Array.from(data, Number), int64: (data) => BigInt64Array.from(data, BigInt) };
const results = [];
for (const { model, inputs } of JSON.parse(await readFile(process.argv[2]))) {
  const session = await ort.InferenceSession.create(await readFile(model), { logSeverityLevel: 4 });
  const tensors = inputs.map(({ name, type, data, shape }) => [name, new ort.Tensor(type, arrays[type](data), shape)]);
  try {
    const outputs = await session.run(Object.fromEntries(tensors));
    results.push(session.outputNames.map((name) => Array.from(outputs[name].data, String)));
  } catch (error) {
    results.push(String(error));
  }
}
console.log(JSON.stringify(results));
