"""Tensors that depend on no input, and so can be read.

Building nodes is slow, and nodes hold their data, so a loop would make new ones at each step. Here an operation is
traced once over stand-ins, into a `Form`. A step then only links `Value` records, and reading one looks up the program
for that pattern of forms. The programs come from the ordinary compiler.
"""
