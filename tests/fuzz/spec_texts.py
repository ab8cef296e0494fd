"""Hypothesis strategies for spec text that is syntactically valid, but not necessarily well typed."""

import inspect
import math

from hypothesis import strategies as st

from mpcompile.diagnostics import SUPPRESSIBLE_CODES
from mpcompile.elaborate.builtins import BUILTINS
from mpcompile.elaborate.modules import load_prelude
from mpcompile.syntax import keywords
from mpcompile.syntax.grammar import load_parser

FUNCTIONS = sorted({*BUILTINS, *load_prelude().declarations})
WORDS = [
    *FUNCTIONS,
    *keywords.CONSTANTS,
    *keywords.DOMAINS,
    *keywords.ELEMENT_KINDS,
    *keywords.STATEMENTS,
    "axis",
    "ε",
    "class",
]
NUMBERS = ["0", "1", "2", "3", "4", "-1", "-2", "0.5", "1e-320", "1e308", "1e999", "100000", "9223372036854775807"]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "@", "<", "<=", "==", "!=", "&", "|", "and", "or", "in", "is"]
STRINGS = ['"sum"', '"relu"', '""', '"{x}"', '"a.{1 + 1}"', '"{"', "'\"'", '"lower"', '"Linear"']
_TERMINAL_TEXTS = {
    "KIND": ["layer", "model", "aggregator", "fn"],
    "STATEMENT": ["let", "message", "aggregate", "update", "readout", "output"],
    "STORAGE": ["param", "buffer"],
    "NAME": ["x", "x", "w", "k", "y", "f", "node", "edge", "int", "sum", "src", "edges", "ε", "class", "lin", "Linear"],
    "NUMBER": [x for x in NUMBERS if x[0] != "-"],
    "STRING": [*STRINGS[:2], "'\"'", *(f'"{code}"' for code in sorted(SUPPRESSIBLE_CODES))],
    "_ALLOW": ["@allow"],
    "_NL": ["\n", "\n", "\r\n", "\n\n", " # note\n", "\n# note\n\t"],
}
_SEPARATORS, _SEPARATORS_IN_BRACKETS = [" "] * 8 + ["\t", "  "], [" "] * 12 + ["\n", " # note\n", "\n\n# note\n"]


class _Grammar:
    """Derives texts from the rules of `mp.lark`, as lark has expanded them."""

    def __init__(self):
        lark = load_parser()
        self.terminal_texts = {x.name: [x.pattern.value.removesuffix(r"\b")] for x in lark.terminals} | _TERMINAL_TEXTS
        self.rules = {}
        for rule in lark.rules:
            self.rules.setdefault(str(rule.origin.name), []).append([str(x.name) for x in rule.expansion])
        self.min_lengths = dict.fromkeys(self.terminal_texts, 1) | dict.fromkeys(self.rules, math.inf)
        for _ in range(30):
            self.min_lengths |= {name: min(map(self._get_min_length, choices)) for name, choices in self.rules.items()}

    def _get_min_length(self, symbols):
        """Returns the number of tokens in the shortest derivation of the sequence `symbols`."""
        return sum(map(self.min_lengths.get, symbols))

    def _generate_tokens(self, symbol, rng, budget):
        """Returns the tokens of a random derivation of `symbol`.

        Most expressions skip most precedence levels, and a rule whose `budget` is below 1 takes its shortest expansion.
        """
        if symbol in self.terminal_texts:
            return [rng.choice(self.terminal_texts[symbol])]
        choices = self.rules[symbol]
        shortest_choice = min(choices, key=self._get_min_length)
        is_level = len(shortest_choice) == 1 and shortest_choice[0] in self.rules and any(symbol in x for x in choices)
        chosen = shortest_choice if budget < 1 or (is_level and rng.random() < 0.8) else rng.choice(choices)
        return [token for x in chosen for token in self._generate_tokens(x, rng, budget / max(len(chosen), 1) ** 0.5)]

    def generate_text(self, symbol, rng):
        """Returns a random derivation of `symbol`, with random whitespace and comments between its tokens."""
        parts, depth = [], 0
        for token in self._generate_tokens(symbol, rng, rng.choice([8, 30, 100])):
            depth += (token in "([") - (token in ")]")
            parts += [token, rng.choice(_SEPARATORS_IN_BRACKETS if depth else _SEPARATORS)]
        return "".join(parts)


_INPUTS = """
  input x: node[4]
  input v: node[2, 3]
  input k: node int
  input w: edge[4]
  input t: edge int[2]
  input n: int
  input g: graph[4]
  param p: [4, 4] = glorot
  param lin = Linear(4, 4)
  buffer b: [4] = 0
"""
_GEOMETRIC_DECLARATIONS = [
    *["let u = v"] * 3,
    "input u: node point[3]",
    "input u: node vector[2, 3]",
    "input u: node eigenvector[4]",
    "let u, l = laplacian_eigen(edges, 4)",
]
_VALUES = [
    "u",
    "u",
    "u[src]",
    "(u[src] - u[dst])",
    "n",
    "x",
    "x",
    "x[src]",
    "x[dst]",
    "v",
    "k",
    "k[src]",
    "w",
    "w",
    "t",
    "g",
    "p",
    "b",
    "(x > 0)",
    "x[0]",
    "w[:0]",
]
_STATIC_VALUES = [
    "edges",
    "pairs",
    "src",
    "node",
    "lin",
    "relu",
    "sum",
    "none",
    "true",
    "inf",
    "(inf - inf)",
    "[]",
    "[0, 1]",
]
_TYPES = ["node[4]", "edge", "any[...]", "[4]", "int", "node point[4]", "node vector[n]", "graph bool[0]", "x[2]"]
_SLICES = [":", "1:", "::-1", "None", "...", "src", "dst", "0", "-1", "[1, 0]", "k"]


def _get_parameter_names(function):
    if function in BUILTINS:
        return list(inspect.signature(BUILTINS[function].implementation).parameters)[1:]
    return [x.name for x in load_prelude().declarations[function].signature]


def _generate_expression(rng, names, depth):
    """Returns a random expression over `names` and the fixed inputs, nested up to `depth` levels."""

    def operand():
        return _generate_expression(rng, names, depth - 1 - rng.randrange(2))

    def generate_call(function):
        parameter_names = _get_parameter_names(function)
        positional_count = min(len(parameter_names), rng.choice([1, 1, 2, 2, 3]))
        named = [f"{name} = {operand()}" for name in parameter_names[positional_count:] if rng.random() < 0.3]
        return f"{function}({', '.join([*(operand() for _ in range(positional_count)), *named])})"

    if depth <= 0:
        return rng.choice(rng.choice([names, names, _VALUES, _VALUES, NUMBERS, NUMBERS[:7], _STATIC_VALUES, STRINGS]))
    productions = [
        *[lambda: generate_call(rng.choice(FUNCTIONS))] * 12,
        *[lambda: f"({operand()} {rng.choice(OPERATORS)} {operand()})"] * 4,
        lambda: f"({rng.choice(['-', '~', 'not '])}{operand()})",
        lambda: f"({operand()})[{', '.join(rng.choice([*_SLICES, operand()]) for _ in range(rng.randint(1, 2)))}]",
        lambda: f"[{operand()}, {rng.choice(['', '*'])}{operand()}]",
        lambda: f"[{operand()} for x in {operand()}]",
        lambda: f"({operand()} if {operand()} else {operand()})",
        lambda: f"({operand()})({operand()})",
        lambda: f"{rng.choice(['lin', 'f', 'agg', 'lin.bias'])}({operand()})",
    ]
    return rng.choice(productions)()


def _generate_statement(rng, names, name):
    """Returns a random statement that reads `names` and usually binds `name`."""
    value, other = _generate_expression(rng, names, rng.randint(1, 2)), _generate_expression(rng, names, 0)
    return rng.choice(
        [
            *(f"{keyword} {name} = {value}" for keyword in _TERMINAL_TEXTS["STATEMENT"] * 2),
            f"{rng.choice(['message', 'aggregate'])} {name} over {rng.choice([other, 'pairs'])} = {value}",
            f"{rng.choice(['let', 'param', 'buffer', 'input'])} {name}: {rng.choice(_TYPES)} = {value}",
            f"param {name} = {value}{rng.choice(['', f' as {other}'])}",
            f"for {name} in {rng.choice(['range(2)', other])} {{ let {name} = {value} }}",
            f"require {value}, {other}",
        ]
    )


@st.composite
def _draw_builtin_calls(draw):
    """Returns a model of random statements that call built-in functions on arbitrary arguments.

    A statement that fails invalidates only the name that it binds, so the later ones are still elaborated.
    """
    rng = draw(st.randoms(use_true_random=True))
    names, lines = ["x"], []
    for i in range(rng.choice([1, 1, 1, 2, 12])):
        lines.append(_generate_statement(rng, names, f"n{i}"))
        names.append(f"n{i}")
    step, formula = (_generate_expression(rng, ["m", "s"] * 4, 1) if rng.random() < 0.5 else "m + s" for _ in range(2))
    body = "\n  ".join(lines)
    parts = {
        "f(": f"fn f(m, s = 1) = {formula}",
        "agg(": f"aggregator agg(x) {{\n  fold m in x with s = 0 {{ let s = {step} }}\n  return s\n}}",
        "": f"model M {{{_INPUTS}  {rng.choice(_GEOMETRIC_DECLARATIONS)}\n  {body}\n  output y = {names[-1]}\n}}\n",
    }
    return "\n".join(part for use, part in parts.items() if use in body)


@st.composite
def _draw_grammatical_text(draw, grammar):
    """Returns a whole file derived from `grammar`, or a model with fixed inputs and one derived statement."""
    rng = draw(st.randoms(use_true_random=True))
    if rng.random() < 0.3:
        return grammar.generate_text("start", rng)
    return f"model M {{{_INPUTS}  {grammar.generate_text('_statement', rng)}\n  output out = x\n}}"


STRATEGIES = {"grammar": st.deferred(lambda: _draw_grammatical_text(_Grammar())), "calls": _draw_builtin_calls()}
