"""webgpu's shaders for the registry's nodes, translated for Metal and Direct3D: `.ci/platforms naga`."""

import json
import subprocess
import sys
from dataclasses import replace
from itertools import product

import ggmlops as gg
import ggmlops_webgpu
from ggmlops_webgpu.kernels.dispatch import program_for
from ggmlops_webgpu.kernels.printer import Features
from ggmlops_webgpu.supports import MINIMUMS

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

sources, features = {}, Features(True, True, True, True)
backends = [ggmlops_webgpu.backend.within(replace(MINIMUMS, has_integer_dots=x)) for x in (False, True)]
for op, backend in product(gg.registry.values(), backends):
    for node in (*op.samples(), *op.benchmarks()):
        for task in backend.tasks(node) if node.computes and backend.supports_op(node) else ():
            program = program_for(task, 2**15)
            bindings = range(len(program.operands))
            sources[program.source(bindings, [0] * len(bindings), features)] = repr(node)

command = ["node", "--input-type=module", "--eval", TRANSLATE]
sys.exit(subprocess.run(command, input=json.dumps(sources), text=True, cwd=sys.argv[1]).returncode)
