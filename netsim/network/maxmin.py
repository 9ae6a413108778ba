"""Max-min fair rates, kept up to date as claims come and go, at a cost that follows what changes.

Every claim is a *member* of its bottleneck and a *guest* on its other resources. The members of a resource all run at
its *level*, so one number changes them all. Rates are max-min fair when no resource is overloaded, and each one that
has members is full and has no guest above its level.

`solve` is progressive filling that visits only the resources where that may have stopped being true, lowest level
first. One with room to spare raises its level, for the time being. One without lowers its level for good and takes
over the guests above it. Levels are fixed-point integers, so running sums never drift and ties cannot cycle.

A resource with few claims, none above an equal split, is not tracked at all: it only gives its claims a *ceiling*.
So the level of a server can move without a visit to the private link of each client.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from heapq import heappop, heappush
from math import inf
from operator import attrgetter
from typing import Any

_ONE = 2.0**160  # a byte a second in fixed point, which resolves 1e-30 of it as finely as a float does
_FEW = 4  # the most claims on an untracked resource
_SHORT = 256  # a ranking up to this length is sorted when read, and a longer one kept in order
_RANK = attrgetter("rank")


class Claim:
    """A demand for as much as possible of several resources at once. `number` is unique and breaks ties."""

    __slots__ = ("bottleneck", "ceiling", "number", "resources")

    def __init__(self, number: int, resources: tuple[int, ...]) -> None:
        self.number, self.resources = number, resources
        self.bottleneck: Resource | None = None
        self.ceiling = inf


class Resource:
    """A tracked resource. `rate` is its level in bytes a second."""

    __slots__ = (
        "caps",
        "guests",
        "hosts",
        "index",
        "level",
        "members",
        "queued",
        "rank",
        "ranking",
        "rate",
        "room",
        "stale",
    )

    def __init__(self, index: int, capacity: float) -> None:
        self.index = index
        self.room = int(capacity * _ONE)  # what the guests leave
        self.level, self.rate = 0, 0.0
        self.rank = index  # orders by level, then index
        self.members: dict[Any, None] = {}
        self.caps: list[tuple[float, int, Any]] = []  # a heap of the members' (ceiling, number, claim), past ones too
        self.guests: dict[Resource, dict[Any, None]] = {}  # by their bottleneck
        self.ranking: list[Resource] = []  # those bottlenecks, by rank unless `stale`
        self.stale = False
        self.hosts: dict[Resource, dict[Any, None]] = {}  # the members, by where they are guests
        self.queued: float = inf  # the level at which the solver will look at it

    def ranked(self) -> list[Resource]:
        if self.stale:
            self.ranking.sort(key=_RANK)
            self.stale = False
        return self.ranking

    def cap(self, claim: Claim, ceiling: float) -> None:
        claim.ceiling = ceiling
        if len(self.caps) > 2 * len(self.members) + 16:
            self.caps = sorted((member.ceiling, member.number, member) for member in self.members)
        elif ceiling < inf:
            heappush(self.caps, (ceiling, claim.number, claim))

    def admit(self, claim: Claim, home: Resource) -> None:
        if home not in self.guests:
            self.guests[home] = home.hosts[self] = {}
            insort(self.ranked(), home, key=_RANK)
        self.guests[home][claim] = None
        self.room -= home.level

    def dismiss(self, claim: Claim, home: Resource) -> None:
        del self.guests[home][claim]
        self.room += home.level
        if not self.guests[home]:
            del self.guests[home], home.hosts[self]
            del self.ranking[bisect_left(self.ranked(), home.rank, key=_RANK)]

    def fair_level(self) -> int:
        """The level that fills this resource, once the faster guests are slowed to it."""
        room, sharers = self.room, len(self.members)
        for home in reversed(self.ranked()):
            if home.level * sharers <= room:
                break
            count = len(self.guests[home])
            room += home.level * count
            sharers += count
        return room // sharers


class MaxMin[C: Claim]:
    """After `solve`, each claim's fair rate is `claim.bottleneck.rate`."""

    def __init__(self, capacity: Sequence[float]) -> None:
        self._capacity = capacity
        self._claims: dict[int, dict[C, None]] = {}  # dicts serve as ordered sets, so that runs repeat
        self._tracked: dict[int, Resource] = {}
        self._queue: list[tuple[int, int]] = []  # a heap of (level, index)
        self._added: dict[C, None] = {}
        self._moved: dict[C, Resource] = {}
        self._changed: dict[Resource, None] = {}

    def add(self, claim: C) -> None:
        self._added[claim] = None
        for index in claim.resources:
            self._claims.setdefault(index, {})[claim] = None

    def remove(self, claim: C) -> None:
        if claim.bottleneck:
            self._leave(claim, claim.bottleneck)
        else:
            del self._added[claim]
        for index in claim.resources:
            claims = self._claims[index]
            del claims[claim]
            if not claims:
                del self._claims[index]
                self._tracked.pop(index, None)

    def solve(self) -> tuple[dict[C, Resource], dict[Resource, None]]:
        """Restores fairness. Returns the claims with a new bottleneck, and the resources with a new level."""
        for claim in self._added:
            self._place(claim)
        self._added.clear()
        while self._queue:
            level, index = heappop(self._queue)
            resource = self._tracked.get(index)
            if resource and resource.queued == level:
                resource.queued = inf
                self._fill(resource)
        moved, changed = self._moved, self._changed
        self._moved, self._changed = {}, {}
        for resource in changed:
            for host in [host for host in resource.hosts if not host.members and len(host.guests) <= _FEW]:
                self._untrack_if_quiet(host)
        return moved, changed

    def _place(self, claim: C) -> None:
        """Gives a new claim its likeliest bottleneck. A wrong guess only costs time."""
        lowest, best = inf, 0
        for index in claim.resources:
            resource, claims = self._tracked.get(index), self._claims[index]
            share = self._capacity[index] / len(claims)
            if resource:
                share = max(share, resource.rate if resource.members else 0.0)
            elif len(claims) > _FEW:
                self._track(index)
            elif len(claims) > 1:
                self._renew_ceilings(index)
            if share < lowest:
                lowest, best = share, index
        self._join(claim, self._tracked.get(best) or self._track(best))

    def _fill(self, resource: Resource) -> None:
        if not resource.members and resource.room >= 0:
            return
        level = resource.fair_level()
        if resource.members and level > resource.level:
            self._set_level(resource, level)
            if resource.guests and resource.ranked()[-1].level > level:
                self._enqueue(resource, level)
        elif self._queue and self._queue[0][0] < level:  # something lower may yet make room
            self._enqueue(resource, level)
        else:
            if level != resource.level:
                self._set_level(resource, level)
            while resource.guests and (home := resource.ranked()[-1]).level > level:
                for claim in list(resource.guests[home]):
                    self._leave(claim, home)
                    self._join(claim, resource)

    def _set_level(self, resource: Resource, level: int) -> None:
        rise, rank = level - resource.level, (level << 64) + resource.index
        resource.level, resource.rate = level, level / _ONE
        self._changed[resource] = None
        for host, claims in resource.hosts.items():
            host.room -= rise * len(claims)
            if len(ranking := host.ranking) > _SHORT:
                del ranking[bisect_left(ranking, resource.rank, key=_RANK)]
                ranking.insert(bisect_left(ranking, rank, key=_RANK), resource)
            else:
                host.stale = True
            if host.members:
                if host.queued > host.level or host.room < host.queued * len(host.members):
                    self._review(host)
            elif host.room < 0:
                self._enqueue(host, 0)
        resource.rank = rank
        while resource.caps and resource.caps[0][0] < resource.rate:
            ceiling, _, claim = heappop(resource.caps)
            if claim.bottleneck is resource and claim.ceiling == ceiling:
                resource.cap(claim, self._ceiling(claim, resource.rate))

    def _review(self, resource: Resource) -> None:
        """Queues a resource whose load changed, no higher than the level from which it may be unfair."""
        if resource.members:
            self._enqueue(resource, min(resource.level, resource.room // len(resource.members)))
        elif resource.room < 0:
            self._enqueue(resource, 0)

    def _enqueue(self, resource: Resource, level: int) -> None:
        if level < resource.queued:
            resource.queued = level
            heappush(self._queue, (level, resource.index))

    def _join(self, claim: C, home: Resource) -> None:
        home.members[claim] = None
        home.cap(claim, self._ceiling(claim, home.rate))
        claim.bottleneck = self._moved[claim] = home
        for index in claim.resources:
            if resource := self._tracked.get(index):
                if resource is not home:
                    resource.admit(claim, home)
                self._review(resource)

    def _leave(self, claim: C, home: Resource) -> None:
        claim.bottleneck = None
        del home.members[claim]
        for index in claim.resources:
            if resource := self._tracked.get(index):
                if resource is not home:
                    resource.dismiss(claim, home)
                self._review(resource)

    def _ceiling(self, claim: C, rate: float) -> float:
        """The claim's smallest equal split of an untracked resource, after tracking those where `rate` exceeds it."""
        ceiling = inf
        for index in claim.resources:
            if index not in self._tracked:
                split = self._capacity[index] / len(self._claims[index])
                if split < rate:
                    self._track(index)
                elif split < ceiling:
                    ceiling = split
        return ceiling

    def _renew_ceilings(self, index: int) -> None:
        for claim in self._claims[index]:
            if claim.bottleneck:
                claim.bottleneck.cap(claim, self._ceiling(claim, claim.bottleneck.rate))

    def _track(self, index: int) -> Resource:
        resource = self._tracked[index] = Resource(index, self._capacity[index])
        for claim in self._claims[index]:
            if claim.bottleneck:
                resource.admit(claim, claim.bottleneck)
        self._review(resource)
        return resource

    def _untrack_if_quiet(self, resource: Resource) -> None:
        count = len(self._claims[resource.index])
        if count <= _FEW and resource.ranked()[-1].rate <= self._capacity[resource.index] / count:
            for home in resource.guests:
                del home.hosts[resource]
            del self._tracked[resource.index]
            self._renew_ceilings(resource.index)
