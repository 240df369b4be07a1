"""`@kernel`: translates Python functions of scalars to the scalar IR, and applies them to tensors.

Start at combinators.py (`map`, `reduce` and so on), which calls translation.py. A function is
translated by abstract interpretation of its AST, in a chain of subclasses that each add a layer:
`Writer`, `ControlFlow`, `ExpressionTranslator`, `FunctionTranslator`.
"""
