"""The lockstep engine: an aligned protocol's own text, run over arrays of nodes that each keep their own clock.

A `place` numbers a node across the repetitions of a batch, which are its `worlds`.
"""
