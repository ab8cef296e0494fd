"""Tests the JSON serialisation of the IR, and the program verifier."""

import copy
import json
import random
from dataclasses import replace
from math import inf, nan

import numpy as np
import pytest

from mpcompile.analysis.input_transformations import generate_random_inputs, is_cheap_to_interpret
from mpcompile.elaborate import Instance, Source, instantiate, load_module
from mpcompile.ir import OPS, Init, InterpreterInputs, IRError, Parameter, Port, Program, make
from mpcompile.ir import build as b
from mpcompile.ir.interpret import interpret_program
from mpcompile.ir.serial import from_json, to_json
from mpcompile.ir.stages import CORE
from mpcompile.ir.verify import verify_program
from tests.fuzz.generator import generate_spec
from tests.support.paths import ROOT

SAMPLES = ROOT / "tests/samples"


def elaborate_source(text):
    return instantiate(Instance(load_module(Source("sample.mp", text)), "M"))


@pytest.mark.parametrize("seed", range(25))
def test_json_round_trip_returns_identical_values(seed):
    program = elaborate_source(generate_spec(seed))
    assert from_json(to_json(program)) == program


def test_special_numbers_round_trip_as_strict_json():
    numbers = (inf, -inf, nan, -0.0, 1.0, 0.1, 5e-324)
    weight = Parameter("w", make("param", name="w", dtype="float", shape=(7,)), Init("constant", numbers))
    values = [b.const(numbers), b.const([2**62 + 1]), b.const([True]), b.const(np.zeros(0))]
    values += [b.pointwise("leaky_relu", weight.value, slope=slope) for slope in (inf, -0.0, 1.0, 1)]
    text = to_json(Program("M", (), (weight,), tuple(Port(f"y{i}", x) for i, x in enumerate(values))))
    json.loads(text, parse_constant=pytest.fail)
    restored = from_json(text)
    assert restored.roots == values
    assert repr(restored.parameters[0].init.numbers) == repr(numbers)


def test_stored_sample_gives_expected_output():
    program = from_json((SAMPLES / "ir-1.json").read_text())
    feed = InterpreterInputs({"node": 2}, {"edges": np.array([[0, 1], [1, 1]])}, {"x": [1, 4]}, {"scale": [2]})
    assert interpret_program(program, feed)["y"].tolist() == [[0], [6]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "IR version 2, but this release reads 1"),
        ('"mpcompile-ir"', '"other"', "not an IR file: format"),
        ("}", "", "not an IR file"),
        ('"op":"maximum"', '"op":"largest"', "`largest`: there is no such op"),
        ('"op":"maximum"', '"op":"and"', "`and` takes operands"),
        ('"op":"dst","args":[', '"op":"dst","args":[999', "is not an earlier instruction"),
        ('"key":"scale"', '"key":"other"', "`other` is not a leaf of that name"),
        ('"name":"y"', '"name":"y=print()"', "not an IR file: outputs.0.name"),
        ('"key":"scale"', '"key":"a\\n"', "not an IR file: parameters.0.key"),
        ('"shape":[1]', '"shape":[-1]', "attrs.shape.0"),
        ('"op":"maximum"', '"op":"maximum","attrs":{"slope":"print()"}', "attrs.slope"),
        ('"op":"maximum"', '"op":"maximum","attrs":{"slope":1}', "`maximum` takes the attributes"),
    ],
)
def test_invalid_files_are_rejected(old, new, message):
    text = (SAMPLES / "ir-1.json").read_text()
    assert old in text
    with pytest.raises(IRError, match=message):
        from_json(text.replace(old, new, 1))


def test_only_core_ops_are_deserialized():
    import mpcompile.lowering  # noqa: F401

    text = (SAMPLES / "ir-1.json").read_text()
    for op in OPS.keys() - CORE.ops.keys() or pytest.fail("lowering defines no ops"):
        with pytest.raises(IRError, match="there is no such op"):
            from_json(text.replace('"op":"dst"', f'"op":"{op}"'))


def test_mutated_file_is_rejected_or_runs():
    rng, run_count = random.Random(0), 0
    texts = [to_json(elaborate_source(generate_spec(seed))) for seed in range(8)]
    attribute_values = [
        0,
        1,
        -1,
        2**62,
        True,
        None,
        "x",
        "int",
        "max",
        "a,a->a",
        [],
        [1, 0],
        {"real": 1.5},
        {"value": 0},
    ]
    for _ in range(500):
        file = json.loads(rng.choice(texts))
        instructions = file["instructions"]
        last = copy.deepcopy(rng.choice(instructions))
        changes = [
            {"op": rng.choice(sorted(CORE.ops))},
            {"args": rng.choices(range(len(instructions)), k=rng.randrange(3))},
        ]
        changes += [{"attrs": last["attrs"] | {name: rng.choice(attribute_values)}} for name in last.get("attrs", ())]
        file |= {
            "instructions": [*instructions, last | rng.choice(changes)],
            "outputs": [{"name": "y", "value": len(instructions)}],
        }
        try:
            program = from_json(json.dumps(file))
        except IRError:
            continue
        if is_cheap_to_interpret(program):
            interpret_program(
                program, generate_random_inputs(program, 3, np.array([[0, 1], [1, 1]]), np.random.default_rng(0))
            )
            run_count += 1
    assert run_count > 20


def test_verifier_reports_each_violated_invariant():
    program = elaborate_source("model M {\ninput x: node\nparam w: [2] = 0\noutput y = w * x\n}")
    [x], [w] = program.inputs, program.parameters
    changes_by_message = {
        "`x` is used but not declared": {"inputs": ()},
        "two outputs are named `y`": {"outputs": program.outputs * 2},
        "the default of `x` has another type": {"inputs": (replace(x, default=w.value),)},
        "`w` has 3 numbers": {"parameters": (replace(w, init=Init("constant", (1, 2, 3))),)},
        "the update of `w` has another type": {"parameters": (replace(w, trainable=False, update=x.value),)},
        "`lane` stands outside a body": {"outputs": (Port("y", make("ids", make("lane"))),)},
        "neither a value nor an edge set": {"outputs": (Port("y", b.nodes()),)},
    }
    for message, changes in changes_by_message.items():
        with pytest.raises(IRError, match=message):
            verify_program(replace(program, **changes))
