"""Print a seeded sample of a file of cases, shared evenly between the ops that ggmlops has."""

import argparse
import gzip
import json
import math
import random
from collections import defaultdict

import ggmlops as gg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="gzipped JSON lines")
    parser.add_argument("--cases", type=int, required=True, help="the most to print")
    parser.add_argument("--elements", type=int, default=2**24, help="the most in all of a case's tensors")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    by_op: defaultdict[str, list[str]] = defaultdict(list)
    with gzip.open(options.file, "rt", encoding="utf-8") as file:
        for line in file:
            case = json.loads(line)
            elements = sum(math.prod(tensor["ne"]) for tensor in (case, *case["src"]) if tensor)
            if case["op"] in gg.registry and elements <= options.elements:
                by_op[case["op"]].append(line.strip())

    # The rarest ops go first, so that what they leave of their share goes to the others.
    left = options.cases
    for done, (op, lines) in enumerate(sorted(by_op.items(), key=lambda item: len(item[1]))):
        count = min(len(lines), left // (len(by_op) - done))
        left -= count
        for line in random.Random(f"{options.seed} {op}").sample(lines, count):
            print(line)


if __name__ == "__main__":
    main()
