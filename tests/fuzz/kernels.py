"""Seeded random kernels, as Python source.

Each takes two ints, a float and a table of `TABLE` ints, and gives an int and a float. Numbers stay
small and whole and nothing divides by zero, so plain Python gives exactly the same answers.
"""

import linecache
import math
import random
from functools import cache

import gpudsl as gd

TABLE = 5
_INTS = "abcd"


class Source(random.Random):
    def __new__(cls, *_):
        return super().__new__(cls)

    def __init__(self, seed, risk):
        super().__init__(seed)
        self.risk, self.helpers, self.counters, self.names = risk, [], 0, list(_INTS)

    def one_of(self, *makers):
        return self.choice(makers)()

    def atom(self):
        return self.choice(self.names) if self.random() < 0.7 else str(self.randint(-3, 9))

    def integer(self, depth=2):
        if not depth or self.random() < 0.25:
            return self.atom()
        a, b = self.integer(depth - 1), self.integer(depth - 1)
        return self.one_of(
            lambda: f"({a} {self.choice('+-*+-&|^')} {b})",
            lambda: f"({a} {self.choice('+-*')} {b})",
            lambda: f"({a} {self.choice(['//', '%'])} {self.choice([2, 3, 4, -5, f'({b} | 1)'])})",
            lambda: f"({a} {self.choice(['<<', '>>'])} {b} % 4)",
            lambda: f"({a} if {self.condition(depth - 1)} else {b})",
            lambda: f"({a} {self.choice(['and', 'or'])} {b})",
            lambda: f"{self.choice(['min', 'max'])}({a}, {b})",
            lambda: self.choice(
                [f"abs({a})", f"(-{a})", f"(~{a})", f"int({self.real(depth - 1)})"]
            ),
            lambda: f"t[{self.index(a, TABLE)}]",
            lambda: f"own[{self.index(a, 3)}]",
        )

    def index(self, of, length):
        reach = length + (self.random() < self.risk)
        return f"{of} % {2 * reach} - {reach}" if self.random() < 0.6 else f"{of} % {reach}"

    def real(self, depth):
        a = self.integer(depth)
        return self.choice([f"(x * 0.5 + {a} % 8)", f"(x - {a} % 8 / 4)", "-x", "abs(x)", "x * x"])

    def condition(self, depth=1):
        a, b, c = (self.integer(depth) for _ in range(3))
        first, second = self.choices(["<", "<=", ">", ">=", "==", "!="], k=2)
        plain = [
            f"{a} {first} {b}",
            f"{a} % 3 == 0",
            f"{a} {first} {b} {second} {c}",
            f"x < {a} % 9",
        ]
        if depth and self.random() < 0.3:
            joint = self.choice(["and", "or", "and not"])
            return f"({self.condition(0)} {joint} {self.condition(depth - 1)})"
        return f"({self.choice(plain)})"

    def arguments(self):
        return f"{self.integer(1)} % 101, {self.integer(1)} % 101, x, t"

    def block(self, depth, in_loop):
        lines = [x for _ in range(self.randint(1, 3)) for x in self.statement(depth, in_loop)]
        return ["    " + line for line in lines]

    def statement(self, depth, in_loop):
        first, second = self.sample(_INTS, 2)
        kinds = [
            lambda: [f"{first} = {self.integer()} % 101 - 30"],
            lambda: [f"{first} += {self.randint(1, 3)}"],
            lambda: [f"{first}, {second} = {second}, {self.integer()} % 101"],
            lambda: [f"x = float(math.floor({self.real(1)}) % 15 - 7)"],
            lambda: [f"own[{self.index(self.atom(), 3)}] = {self.integer()} % 101"],
            lambda: [f"if {self.condition()}:", "    " + self.leave(in_loop)],
        ]
        if self.helpers:
            kinds.append(lambda: [f"{first}, x = {self.choice(self.helpers)}({self.arguments()})"])
        if self.random() < self.risk:
            kinds.append(lambda: [f"assert {self.integer()} % 50"])
        if depth:
            kinds += [lambda: self.branch(depth - 1, in_loop), lambda: self.loop(depth - 1)] * 2
        return self.one_of(*kinds)

    def leave(self, in_loop):
        if in_loop and self.random() < 0.7:
            return self.choice(["break", "continue"])
        return f"return {self.integer()} % 101, x"

    def branch(self, depth, in_loop):
        lines = [f"if {self.condition()}:", *self.block(depth, in_loop)]
        for head in (f"elif {self.condition()}:", "else:"):
            lines += [head, *self.block(depth, in_loop)] if self.random() < 0.4 else []
        return lines

    def loop(self, depth):
        self.counters += 1
        i, stop = f"i{self.counters}", self.choice(["3", f"{self.integer(1)} % 6"])
        ranges = [stop, f"{self.atom()} % 3, {stop} + 2, 2", f"{stop}, -1, -1 - {self.atom()} % 2"]
        head = [f"for {i} in range({self.choice(ranges)}):"]
        if self.random() < 0.4:
            head = [f"{i} = 0", f"while {i} < 5 and {self.condition()}:", f"    {i} += 1"]
        self.names.append(i)
        body = self.block(depth, in_loop=True)
        self.names.pop()
        return head + body + (["else:", *self.block(0, False)] if self.random() < 0.15 else [])

    def function(self, name, depth):
        """A helper may call itself, in tail position, with a fifth argument that runs down."""
        recurs = name != "main" and self.random() < 0.4
        lines = [
            "@gd.kernel",
            f"def {name}(a: int, b: int, x: float, t, left: int = 3) -> tuple[int, float]:",
            "    c, d, own = 1, t[0], [a, 0, b]",
            *self.block(depth, False),
            *self.block(depth - 1, False),
        ]
        if recurs:
            lines += [
                f"    if left and {self.condition()}:",
                f"        return {name}({self.arguments()}, left - 1)",
            ]
        self.helpers.append(name)
        return [*lines, "    return (a + 2 * b + 3 * c + 5 * d + own[c % 3]) % 101, x", ""]


@cache
def source_of(seed, risk=0.0):
    """`risk` is the chance that an index can be out of range, or that there is an `assert`."""
    writer = Source(seed, risk)
    helpers = [writer.function(f"helper{k}", 1) for k in range(writer.choice([0, 0, 1, 2]))]
    return "\n".join(line for each in [*helpers, writer.function("main", 2)] for line in each)


@cache
def kernel_of(seed, risk=0.0):
    return main_of(source_of(seed, risk), f"<kernel {seed} {risk}>")


def main_of(text, name):
    """The function `main` of a module that has this text, and this `name` for its file."""
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    names = {"gd": gd, "math": math, "__name__": "fuzzed"}
    exec(compile(text, name, "exec"), names)
    return names["main"]
