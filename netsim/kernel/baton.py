"""The right to go on, which one node holds at a time and which outlives that node's crash."""

from netsim.kernel.messages import Message
lazy from netsim.kernel.event import Run


class Baton:
    """An ideal lock service: like the notice of a crash, it costs no time and no bytes.

    A node that gets the baton other than by `node.accept` finds a notice in its mailbox, which is not `ok`.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self.holder: int | None = None
        self.note = 0
        """A number that goes with the baton, and that only its holder should change."""
        self._holders: dict[int, None] = {}  # the latest last

    @property
    def never_moved(self) -> bool:
        return len(self._holders) == 1

    def start(self, node: int) -> None:
        """Gives the baton to its first holder, unless it has had one."""
        if self.holder is None:
            self.holder, self._holders[node] = node, None
            self._bequeath()

    def take(self, node: int) -> None:
        self._holders.pop(node, None)
        self.holder, self._holders[node] = node, None

    def drop(self, node: int) -> None:
        """A node is down. If it has the baton, that returns to the latest holder that is up, or else to any node."""
        if node == self.holder:
            self._bequeath()

    def _bequeath(self) -> None:
        network, now = self._run.world.network, self._run.clock.now
        heirs = [*reversed(self._holders), *range(network.size)]
        outages = network.outages
        heir = min(heirs, key=lambda node: outages.up_after(node, now)) if outages else heirs[0]
        self.take(heir)
        self._run.nodes[heir]._put(Message.notice(heirs[0], heir, self._run.completed + 1, now))
