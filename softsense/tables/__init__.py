"""Parses tables of cells, from files or DataFrames, into readings and lab results.

`readings` converts a `RawTable` to readings, and `labs` converts one to lab results. Both use `layout` for
the role of each column, `times` for the timestamps and `cells` for the values. The detected format and all
notes for the user are recorded in a `ParseContext`.
"""
