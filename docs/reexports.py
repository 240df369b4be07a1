"""A Griffe extension: the reference lists what a module re-exports with `import name as name`."""

import ast

import griffe


class Reexports(griffe.Extension):
    def on_alias_instance(self, *, node, alias, **_):
        names = node.names if isinstance(node, ast.ImportFrom) else []
        if any(x.name == x.asname == alias.name for x in names):
            alias.public = True
