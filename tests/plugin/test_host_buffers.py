"""The program's host buffers, in the memory that it shares with us."""

import mmap
import sys
from types import SimpleNamespace

import pytest

from ggmlops.plugin.host_buffers import HostBuffers
from ggmlops.plugin.wire import FAILED, REQUESTS_BYTES


@pytest.mark.skipif(sys.platform != "linux", reason="`ggmlops run` needs Linux")
def test_a_gap_is_used_again_and_pages_are_pinned_only_while_taken():
    page, pinned = mmap.PAGESIZE, []

    def pin(pages):
        pinned.append(pages.size // page)
        return lambda size=pinned[-1]: pinned.remove(size)

    buffers = HostBuffers(SimpleNamespace(pin=pin), mmap.mmap(-1, REQUESTS_BYTES + 6 * page))
    starts = [buffers.allocate(nbytes) for nbytes in (page + 1, 0, 3 * page, 1)]
    assert starts == [*(REQUESTS_BYTES + pages * page for pages in (0, 2, 3)), FAILED]
    buffers.free(starts[0])
    assert (buffers.allocate(3 * page), buffers.allocate(page), pinned) == (FAILED, starts[0], [1, 3, 1])
    buffers.close()
    assert not pinned
