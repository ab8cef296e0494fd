"""Tests the rewriter's traversals, the pass manager, the pass verifier and the printer."""

import pytest

from mpcompile.ir import IRError, make
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.printer import format_program
from mpcompile.ir.stages import CORE
from mpcompile.scheduling.legalize import legalize_values
from mpcompile.transforms.pass_manager import has_any_op, make_rewrite_pass, observe_passes, run_passes
from mpcompile.transforms.rewriter import GreedyRewriter, InstructionSelector, Rewriter, RewriteRule, rule
from tests.support.op_cases import CASES, DST, SRC, X, Y, build_program, op


def make_renaming_rule(old_op, new_op):
    return RewriteRule(p.op(old_op, "x"), lambda rewriter, y, x: op(new_op, x))


def test_only_the_greedy_rewriter_rewrites_replacements():
    root, rules = op("sin", X), [make_renaming_rule("sin", "cos"), make_renaming_rule("cos", "exp")]
    assert Rewriter(rules, [root]).run()[root] is op("cos", X)
    assert GreedyRewriter(rules, [root]).run()[root] is op("exp", X)
    assert GreedyRewriter(rules, [root], frozen=[root]).run()[root] is root


def test_only_the_instruction_selector_matches_original_operands():
    root = op("exp", op("sin", X))
    rules = [make_renaming_rule("sin", "cos"), RewriteRule(p.exp(p.sin("x")), lambda rewriter, y, x: x)]
    assert Rewriter(rules, [root]).run()[root] is op("exp", op("cos", X))
    assert InstructionSelector(rules, [root]).run()[root] is X


def test_declined_match_is_retried_with_the_next_captures():
    keep_y = RewriteRule(p.commutative(p.add("x", "_")), lambda rewriter, y, x: x if x is Y else None)
    assert Rewriter([keep_y], [X + Y]).run()[X + Y] is Y


def test_rule_requires_a_root_op():
    with pytest.raises(ValueError, match="op of its root"):
        rule(p.capture("x"))


def test_condition_sees_the_result_of_the_previous_pass():
    passes = [
        make_rewrite_pass(f"{old}-to-{new}", CORE, [make_renaming_rule(old, new)], condition=has_any_op(old))
        for old, new in [("sin", "cos"), ("sin", "tanh"), ("cos", "exp")]
    ]
    names = []
    with observe_passes(lambda completed, before, after: names.append(completed.name)):
        assert run_passes(passes, build_program([op("sin", X)])).roots == [op("exp", X)]
    assert names == ["sin-to-cos", "cos-to-exp"]


@pytest.mark.parametrize(
    ("replacement", "message"),
    [(make("copy", X), "the stage `core` has no op `copy`"), (Y, "is a new leaf"), (X > 0, "result 0 was")],
)
def test_faulty_pass_fails_in_every_test(replacement, message):
    faulty = make_rewrite_pass("faulty", CORE, [RewriteRule(p.sin(), lambda rewriter, y: replacement)])
    with pytest.raises(IRError, match=f"after the pass `faulty`: .*{message}"):
        run_passes([faulty], build_program([op("sin", X)]))


def test_format_program():
    assert format_program(build_program([b.reduce(b.gather(X, SRC) * 2.0, DST)])).splitlines() == [
        "%0 = nodes(name='node') : nodes domain",
        "%1 = input(%0, name='x') : float[3] on %0",
        "%2 = edges(%0, %0, name='edges') : edges domain",
        "%3 = src(%2) : index into %0 on %2",
        "%4 = gather(%1, %3) : float[3] on %2",
        "%5 = const(data=2.0) : float[]",
        "%6 = mul(%4, %5) : float[3] on %2",
        "%7 = dst(%2) : index into %0 on %2",
        "%8 = reduce(%6, %7, kind='sum') : float[3] on %0",
        "output out0 = %8",
    ]


@pytest.mark.parametrize("case", CASES)
def test_every_stage_up_to_kernels_can_be_printed(case):
    texts = []
    with observe_passes(lambda completed, *programs: texts.extend(map(format_program, programs))):
        roots = legalize_values(build_program(CASES[case]).specialize_mode(True).roots)
    assert texts and all(text.count("\noutput ") == len(roots) for text in texts)
