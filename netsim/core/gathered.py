"""The vectors that many nodes received, held as rows of one table and never copied for each edge."""

from dataclasses import dataclass

lazy import torch

from netsim.core.tensor import Tensor

_DENSE = 8  # a matrix product beats gathering while the table has at most this many rows for each slot
_SHARED = 3  # and, for distances, while each row fills more than this many slots
_CHUNK = 2**18


@dataclass(frozen=True)
class Gathered:
    """Node i's slot k holds row `index[i, k]` of its block's table. Each block serves an equal run of nodes."""

    table: Tensor  # [block, row, value]
    index: Tensor  # [node, slot]

    @classmethod
    def of(cls, vectors: Tensor) -> Gathered:
        """From `[node, slot, value]`."""
        nodes, slots, _ = vectors.shape
        return cls(vectors, torch.arange(slots, device=vectors.device).expand(nodes, slots))

    def vectors(self) -> Tensor:
        """`[node, slot, value]`, which takes memory for every edge."""
        return self.table.flatten(0, 1)[self._rows()]

    def vectors_of(self, node: int, slots: Tensor) -> Tensor:
        return self.table[node * len(self.table) // len(self.index)][self.index[node, slots]]

    def pick(self, of_rows: Tensor) -> Tensor:
        """`[node, slot]`, from a value for each `[block, row]`."""
        return of_rows.gather(1, self.index.reshape(len(of_rows), -1)).view(self.index.shape)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """`[node, value]`: each node's vectors, weighted by `[node, slot]`."""
        (blocks, rows, width), (nodes, slots) = self.table.shape, self.index.shape
        if slots and (rows > _DENSE * slots or not weights.is_cpu):  # a GPU's scatter_add_ sums in no fixed order
            table = self.table.flatten(0, 1)
            return torch.nn.functional.embedding_bag(self._rows(), table, mode="sum", per_sample_weights=weights)
        matrix = weights.new_zeros(nodes, rows).scatter_add_(1, self.index, weights)
        return (matrix.view(blocks, nodes // blocks, rows) @ self.table).view(nodes, width)

    def squared_distance(self, own: Tensor) -> Tensor:
        """`[node, slot]`: from each node's `own` vector to those it received."""
        (blocks, rows, width), (nodes, slots) = self.table.shape, self.index.shape
        if rows <= _DENSE * slots and nodes * slots > _SHARED * blocks * rows:
            table, wide = self.table.double(), own.double()  # float32 would lose small distances
            norms = torch.linalg.vecdot(table, table)[:, None]
            partial = torch.baddbmm(norms, wide.view(blocks, -1, width), table.mT, alpha=-2).view(nodes, rows)
            return partial.gather(1, self.index).add_(torch.linalg.vecdot(wide, wide)[:, None]).clamp_(min=0).to(own)
        step = max(1, (_CHUNK if own.is_cpu else 256 * _CHUNK) // max(1, slots * width))
        table, parts = self.table.flatten(0, 1), zip(self._rows().split(step), own.split(step), strict=True)
        gaps = (torch.nn.functional.embedding(index, table).sub_(mine[:, None]) for index, mine in parts)
        return torch.cat([gap.square_().sum(2) for gap in gaps])

    def replaced(self, where: Tensor, vectors: Tensor) -> Gathered:
        """With the slots `where` holding `vectors`, which is `[node, slot or 1, value]`."""
        (blocks, rows, width), each = self.table.shape, vectors.shape[1]
        added = vectors.reshape(blocks, -1, width)
        places = torch.arange(rows, rows + added.shape[1], device=added.device).repeat(blocks).view(len(where), each)
        return Gathered(torch.cat([self.table, added], 1), torch.where(where, places, self.index))

    def _rows(self) -> Tensor:
        blocks, rows, _ = self.table.shape
        if blocks == 1:
            return self.index
        first = torch.arange(blocks, device=self.index.device) * rows
        return self.index + first.repeat_interleave(len(self.index) // blocks)[:, None]
