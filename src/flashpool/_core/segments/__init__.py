"""Segments: the rows of an array that share a number.

An *item* is a row of the input, perhaps chosen by `gather` and scaled by `weights`. It belongs to the segment
that `index` names, or to the one between whose `offsets` it lies. A `mask` may leave it out. The rows are
counted by the axis `dim`, and a row has all the other axes.
"""
