"""Who holds which block of the pool. No tensors here."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Lease:
    """The blocks promised to one request, and those of them that it has taken."""

    limit: int
    blocks: list[int] = field(default_factory=list)


class BlockPool:
    """Blocks 1 to `size`; block 0 is scratch. Promises never exceed the pool, so taking a block cannot fail."""

    def __init__(self, size: int, block_size: int) -> None:
        self.size = size
        self.block_size = block_size
        self.clear()

    def clear(self) -> None:
        """Take every block back, whatever state an interrupt has left."""
        self._free = list(range(self.size, 0, -1))
        self._leases: set[Lease] = set()
        self._promised = 0

    @property
    def held(self) -> int:
        return self.size - len(self._free)

    def lease(self, limit: int) -> Lease | None:
        """A promise of `limit` blocks, or None if the pool cannot make it yet."""
        if self._promised + limit > self.size:
            return None
        lease = Lease(limit)
        self._leases.add(lease)
        self._promised += limit
        return lease

    def fill(self, lease: Lease, count: int) -> None:
        """Let `lease` hold `count` blocks, as far as its limit allows."""
        for _ in range(min(count, lease.limit) - len(lease.blocks)):
            lease.blocks.append(self._free.pop())

    def lower(self, lease: Lease, limit: int) -> None:
        """Give up the promise beyond `limit`, as far as it has not been taken."""
        limit = min(lease.limit, max(limit, len(lease.blocks)))
        self._promised -= lease.limit - limit
        lease.limit = limit

    def release(self, lease: Lease) -> None:
        self._leases.remove(lease)
        self._promised -= lease.limit
        self._free.extend(reversed(lease.blocks))

    def check(self) -> None:
        """Raise unless every block is in exactly one place and every promise can be kept."""
        held = [block for lease in self._leases for block in lease.blocks]
        if sorted(held + self._free) != list(range(1, self.size + 1)):
            raise AssertionError("a block is lost or held twice")
        if any(len(lease.blocks) > lease.limit for lease in self._leases):
            raise AssertionError("a lease holds more than its limit")
        if not sum(lease.limit for lease in self._leases) == self._promised <= self.size:
            raise AssertionError("the promises do not add up")


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
