"""Seeded random kernels whose float result has derivatives.

They have the control flow of those in `kernels`. Each also takes a second float and a float table
of `ROWS` by `TABLE`, and even the outermost may call itself.
"""

from functools import cache

from tests.fuzz.kernels import TABLE, Source, main_of

ROWS = 2


class _SmoothSource(Source):
    def index(self, of, length):
        """Never a constant, which out of range would be refused before the kernel runs."""
        return super().index(f"({of} + t[1])" if self.risk else of, length)

    def real_atom(self):
        return self.one_of(
            lambda: "x",
            lambda: self.choice("xyz"),
            lambda: self.choice("xyz"),
            lambda: f"w[{self.index(self.atom(), ROWS)}, {self.index(self.atom(), TABLE)}]",
            lambda: f"kept[{self.index(self.atom(), 3)}]",
        )

    def smooth(self, depth=2):
        if not depth or self.random() < 0.2:
            return self.real_atom()
        a, b = self.smooth(depth - 1), self.smooth(depth - 1)
        return self.one_of(
            lambda: f"({a} {self.choice('+-*')} {b})",
            lambda: f"({a} * {b} + 0.3)",
            lambda: f"({a} / (1.5 + {b} ** 2))",
            lambda: f"({a} * ({self.atom()} % 3 - 0.8))",
            lambda: f"({a} if {self.condition(0)} else {b})",
            lambda: f"(math.log({a}) if {a} > 0.31 else {b})",
            lambda: f"{self.choice(['min', 'max'])}({a}, {b} + 0.013)",
            lambda: f"math.{self.choice(['sin', 'cos', 'atan', 'erf', 'asinh'])}({a})",
            lambda: f"math.{self.choice(['hypot', 'atan2'])}({a}, 1.2 + math.sin({b}))",
        )

    def bounded(self):
        return f"math.{self.choice(['sin', 'tanh', 'atan'])}({self.smooth()})"

    def real(self, depth):
        """Only for decisions, so it is whole for no round number."""
        return f"({self.real_atom()} * 2.7 + 0.37)"

    def condition(self, depth=1):
        if self.random() < 0.3:
            return f"({self.real_atom()} < {self.real_atom()} + 0.013)"
        return super().condition(depth)

    def arguments(self):
        return f"{super().arguments()}, {self.bounded()}, w"

    def leave(self, in_loop):
        line = super().leave(in_loop)
        return f"{line} * {self.bounded()}" if line.startswith("return") else line

    def statement(self, depth, in_loop):
        lines = super().statement(depth, in_loop)
        if self.random() < 0.65 and not lines[0].startswith("x = float"):
            return lines
        first, second = self.sample("xyz", 2)
        return self.one_of(
            lambda: [f"{first} = {self.bounded()}"],
            lambda: [f"{first} += 0.3 * {self.bounded()}"],
            lambda: [f"{first}, {second} = {second}, {self.choice([first, self.bounded()])}"],
            lambda: [f"kept[{self.index(self.atom(), 3)}] = {self.bounded()}"],
            lambda: [f"{first} = {self.choice(['0.7', second])}"],
            lambda: ["for each in kept:", f"    {first} = math.sin({first} * each + {second})"],
            lambda: [f"shift(kept, {self.bounded()})"],
        )

    def function(self, name, depth):
        head, _, start, *body, _, end = super().function(name, depth)
        parameters = "a: int, b: int, x: float, t, y: float, w: gd.Tensor, left: int = 3"
        return [
            head,
            f"def {name}({parameters}) -> tuple[int, float]:",
            start,
            "    z, kept = 0.4, [x, 0.2, y]",
            *body,
            "    return (a + 2 * b + c) % 101, math.sin(x + y * z + kept[d % 3])",
            end,
        ]


_SHIFT = """@gd.kernel
def shift(items, new) -> None:
    for k in range(2):
        items[k] = items[k + 1]
    items[2] = new
"""


@cache
def smooth_source_of(seed, risk=0.0):
    """`risk` is the chance that an index can be out of range, or that there is an `assert`."""
    writer = _SmoothSource(seed, risk)
    helpers = [writer.function(f"helper{k}", 1) for k in range(writer.choice([0, 0, 0, 1, 1, 2]))]
    functions = [[_SHIFT], *helpers, writer.function("entry", writer.choice([1, 1, 2]))]
    return "\n".join(line for each in [*functions, ["main = entry"]] for line in each)


@cache
def smooth_kernel_of(seed, risk=0.0):
    return main_of(smooth_source_of(seed, risk), f"<smooth kernel {seed} {risk}>")
