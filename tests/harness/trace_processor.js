// Pipes RPC bytes through the trace processor that Perfetto's UI runs in a web worker: stdin in, stdout out.
// Usage: node trace_processor.js FOLDER_OF_THE_UI
"use strict";

const fs = require("fs");
const path = require("path");
const vm = require("vm");

const read = (name) => fs.readFileSync(path.join(process.argv[2], name));

global.self = { location: { href: "" } };
global.importScripts = () => {};
global.XMLHttpRequest = class {
  open(method, name) {
    this.response = read(name);
  }
  send() {}
};
console.log = console.error;

// The worker does not say when its engine is ready, so the bridge that knows is taken out of it.
const worker = read("engine_bundle.js").toString();
vm.runInThisContext(worker.replace("const wasmBridge =", "const wasmBridge = self.bridge ="));
const bridge = global.self.bridge;
bridge.whenInitialized.then(() => {
  bridge.initialize({ postMessage: (bytes) => process.stdout.write(bytes) });
  bridge.onMessage({ data: fs.readFileSync(0) });
});
