"""Which of a program's results must reach its memory, and when its graph must run a node at a time."""

import numpy as np

from ggmlops.interop.upstream import RELEASED
from ggmlops.plugin.graphs import Sent, import_graph, pieces
from ggmlops.plugin.wire import IS_COMPUTED, RECORD, Usage


def tensor(name, data, source=None, count=4, uses=1, usage=Usage.COMPUTE):
    """A leaf, or SQR of the source, as plugin.c describes it."""
    record = np.zeros(1, RECORD)
    record["address"], record["name"], record["data"] = ord(name), name, data
    record["ne"], record["nb"] = (count, 1, 1, 1), (4, *[4 * count] * 3)
    record["usage"], record["uses"] = usage, uses
    if source is None:
        return record
    record["op"], record["flags"], record["is_node"] = RELEASED.names[""].index("SQR"), IS_COMPUTED, 1
    record["src"][0, 0] = source["address"][0]
    listed = source[:1].copy()
    listed["is_node"] = 0
    return np.concatenate([record, listed])


def chain(names, start=0, **options):
    made = [tensor(names[0], start, **options)]
    for place, name in enumerate(names[1:], 1):
        made.append(tensor(name, start + 256 * place, made[-1], **options))
    return made[1:]


def written(*nodes):
    roots = import_graph(Sent(np.concatenate(nodes))).roots
    return "".join(sorted(each.name for each, root in roots.items() if not root.is_read))


def test_a_callback_finds_the_last_node_and_its_sources():
    assert written(*chain("abcde")) == "de"


def test_every_result_is_kept_where_none_shares_its_memory():
    empty = chain("xy", start=256, count=0, usage=Usage.ANY)  # it has the address of another
    assert written(*empty, *chain("abcde", usage=Usage.ANY)) == "bcde"


def test_a_leaf_that_is_an_earlier_result_splits_the_graph():
    first = chain("ab")
    assert len(pieces(np.concatenate([*first, *chain("cd", start=256)]))) == 2
    assert len(pieces(np.concatenate([*first, *chain("cd", start=1024)]))) == 1
