"""webgpu's shaders for the registry's nodes, translated for Metal and Direct3D: `.ci/platforms naga`."""

import json
import subprocess
import sys

import ggmlops as gg
from ggmlops_webgpu import backend
from ggmlops_webgpu.kernels.dispatch import program_for
from ggmlops_webgpu.kernels.printer import Features

TRANSLATE = """
import { readFileSync } from "node:fs";
import { parseWgsl, validate, writeHlsl, writeMsl } from "naga-wasm";
const shaders = Object.entries(JSON.parse(readFileSync(0)));
for (const [source, node] of shaders) {
    try {
        const module = parseWgsl(source), info = validate(module);
        writeMsl(module, info, { langVersion: [2, 4] });
        writeHlsl(module, info, { shaderModel: "6_0" });
        module.free(), info.free();
    } catch (error) {
        console.log(node, error.formatted ?? error);
        process.exitCode = 1;
    }
}
console.log(shaders.length, "shaders");
"""

sources = {}
for op in gg.registry.values():
    for node in (*op.samples(), *op.benchmarks()):
        for task in backend.tasks(node) if node.computes and backend.supports_op(node) else ():
            program = program_for(task, 2**15)
            bindings = range(len(program.operands))
            sources[program.source(bindings, [0] * len(bindings), Features(True, True, True))] = repr(node)

command = ["node", "--input-type=module", "--eval", TRANSLATE]
sys.exit(subprocess.run(command, input=json.dumps(sources), text=True, cwd=sys.argv[1]).returncode)
