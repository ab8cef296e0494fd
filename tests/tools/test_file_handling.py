"""Tests unusual and malicious spec, graph and weights files, and that commands never corrupt existing files."""

import io
import json
import os
import pickle
import stat
import sys
import traceback
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import mpcompile
from mpcompile.tools.cli import main
from mpcompile.utils.atomic_write import write_atomically
from tests.support.backends import assert_values, make_edge_index, make_floats
from tests.support.command_line import FILES

X, INDEX = make_floats([1], [2]), make_edge_index((0, 1), (1, 1))
RESULT = '{"a": [[0.0], [3.5]]}\n'


@pytest.mark.parametrize(
    ("expression", "message", "column"),
    [
        ("x * “2”", 'write `"`', 18),
        ("x − 1", "write `-`", 16),
        ("x\u00a0+ 1", "write a plain space", 15),
        ("x $ 2", "unexpected `$`", 16),
        ("x ^ 2", "write `**` for a power", 16),
        ("sum(x, dim = 0)", "write `axis =`", 21),
        ("x if True else x", "write `true`", 19),
        ("(x + 1", "this `(` is never closed", 14),
    ],
)
def test_syntax_error_reports_hint_and_location(cli, expression, message, column):
    Path("a.mp").write_text(f"model M {{\n  input x: node[2]\n  output y = {expression}\n}}\n", "utf-8")
    printed = cli("lint a.mp", 1)
    assert message in printed and f"a.mp:3:{column}" in printed and "1 error" in printed


def test_names_reserved_by_python_or_torch_are_usable(backend):
    text = """
    layer None {
      input self: any[1]
      param forward = 2
      param _parameters = 1
      output y = self * forward * _parameters
    }
    model M {
      input torch: node[1]
      param training = None()
      param class = 3
      param __init__ = 1 as "_modules.0.é"
      aggregate lambda = sum(training(torch[src]) * class * __init__)
      output lambda
    }"""
    assert_values(backend.build(text)(X, INDEX), [[0], [18]])


@pytest.mark.parametrize(
    "inputs", ['input x: node as "ﬁ"\ninput y: node as "fi"', 'input x: node as "class"\ninput y: node as "class_"']
)
def test_names_that_collide_in_python_are_rejected(inputs):
    with pytest.raises(mpcompile.SpecError, match=r"error\[duplicate\]"):
        mpcompile.loads(f"model M {{\n{inputs}\noutput z = x + y\n}}").M()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid such names")
def test_file_name_and_comments_are_escaped_in_generated_code(backend, tmp_path):
    path = tmp_path / os.fsdecode(b'"""\'{x}%s\\\nraise SystemExit #caf\xe9.mp')
    path.write_text("""# \"\"\" ''' \\
    model M {  # \"); raise SystemExit
      input x: node[1]
      param table = [1, 2, 3]
      aggregate a = sum(table[int(x[src])])  # \\N{x} \"\"\"
      output a
    }""")
    model = backend.wrap(backend.load(path).M().eval())
    assert_values(model(X, INDEX), [[0], [5]])
    with pytest.raises(Exception, match="raise SystemExit #caf"):
        model(X + 1, INDEX)


def test_diagnostics_omit_terminal_control_characters(cli):
    Path("a.mp").write_text('model M { require false, "\x1b[2J\x07" }')
    printed = cli("lint a.mp", 1)
    assert "[2J" in printed and "\x1b" not in printed and "\x07" not in printed


def test_output_is_utf_8_whatever_the_locale(cli, monkeypatch):
    Path("é.mp").write_text(FILES["sum.mp"].replace("a =", "λ =").replace("output a", "output λ"), "utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["explain", "é.mp", "--format", "svg"]) == 0
    assert "λ" in ElementTree.fromstring(sys.stdout.buffer.getvalue()).itertext()


def test_imports_read_only_specs(cli):
    Path("blocks.py").write_text("open('ran', 'w')")
    for module in ("blocks", "blocks.py", "os", "std.__init__", "．．/blocks", "..blocks"):
        Path("a.mp").write_text(f"from {module} import f", "utf-8")
        assert "1 error" in cli("lint a.mp", 1)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("action", "hint"),
    [
        (lambda: mpcompile.load("std.conv.GCNConv"), 'write `load("std.conv").GCNConv`'),
        (lambda: mpcompile.load("std.convs"), "the library has `std.conv`"),
        (lambda: mpcompile.loads("from std.conv.gcnconv import GCNConv"), "write `from std.conv import GCNConv`"),
        (lambda: mpcompile.load(FILES["sum.mp"]), "`mpcompile.loads`"),
    ],
)
def test_unknown_module_error_has_a_hint(action, hint):
    with pytest.raises(mpcompile.SpecError) as caught:
        action()
    assert hint in str(caught.value)


def test_call_and_export_tracebacks_omit_compiler_frames(tmp_path):
    model = mpcompile.loads("model M {\ninput x: node[d]\nrequire d > 1\noutput x\n}").M()
    for action in (lambda: model(X), lambda: mpcompile.export_onnx(model, tmp_path / "m.onnx", shapes={"x": [1]})):
        with pytest.raises(mpcompile.SpecError, match="requirement") as caught:
            action()
        assert str(Path(mpcompile.__file__).parent) not in "".join(traceback.format_exception(caught.value))


GRAPH = FILES["g.json"].replace("ignored", "café")


@pytest.mark.parametrize(
    "content",
    [
        GRAPH.encode("utf-8-sig"),
        GRAPH.encode("utf-16"),
        json.dumps(json.loads(GRAPH), indent="\t").replace("\n", "\r\n").encode(),
        GRAPH.replace("[[0, 1], [1, 1]]", "[[0.0, 1.0], [1.0, 1e0]]").encode(),
    ],
)
def test_json_encodings_and_number_formats_are_accepted(cli, content):
    Path("é.JSON").write_bytes(content)
    assert cli("run sum.mp é.JSON") == RESULT


def test_array_dtypes_and_layouts_are_accepted(cli):
    x, index = np.array([[1, 9], [2.5, 9]]), np.array([[0, 1], [1, 1]])
    for dtypes in ((">f4", ">i8"), ("f8", "i4"), ("f2", "u1")):
        np.savez_compressed("g.npz", x=x.astype(dtypes[0])[:, :1], edge_index=np.asfortranarray(index, dtypes[1]))
        assert cli("run sum.mp g.npz") == RESULT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GRAPH.encode("cp1252"), "is not UTF-8 text, at line 1"),
        (GRAPH.replace('"x"', "\n“x”").encode(), "line 2, column 1, at '“x”"),
        (GRAPH.replace("2.5", "−2.5").encode(), "column 14, at '−2.5"),
        (GRAPH.replace("2.5", "null").encode(), "x[1][0] is null"),
        (GRAPH.replace("2.5", '"2.5"').encode(), 'x[1][0] is "2.5"'),
        (GRAPH.replace("title", "x").encode(), '"x" is given 2 times'),
        (GRAPH.replace("[[0,", "[[0.5,").encode(), "`edge_index`"),
        (b"[" * 100_000, "cannot be read"),
    ],
)
def test_invalid_graph_error_reports_cause_and_location(cli, content, message):
    Path("bad.json").write_bytes(content)
    assert message in cli("run sum.mp bad.json", 1)


def test_misspelt_optional_input_causes_a_warning(cli):
    Path("a.mp").write_text("model M {\ninput x: node[1]\nreadout a = sum(x)\noutput a\n}")
    Path("a.json").write_text('{"x": [[1], [2]], "Batch": [0, 1], "y": [0, 1]}')
    assert "`Batch` is ignored; did you mean `batch`?" in cli("run a.mp a.json")


def test_boolean_setting_rejects_the_string_no(cli):
    Path("a.mp").write_text("model M(twice = true) {\ninput x: node[1]\noutput y = 2 * x if twice else x\n}")
    assert json.loads(cli("run a.mp g.json --set twice=FALSE")) == {"y": [[1], [2.5]]}
    assert "write true or false" in cli("run a.mp g.json --set twice=no", 2)


class Payload:
    def __reduce__(self):
        return open, ("ran", "w")


def test_nothing_is_unpickled(cli):
    torch.save({"scale": Payload()}, "a.pt")
    Path("b.pt").write_bytes(pickle.dumps(Payload(), 2))
    for weights in ("a.pt", "b.pt"):
        assert "state_dict of plain tensors" in cli(f"run m.mp g.json --set d=1 --weights {weights}", 1)
    np.savez("g.npz", x=np.array([Payload()]))
    assert "plain arrays" in cli("run sum.mp g.npz", 1)
    assert not Path("ran").exists()


def test_corrupt_archives_are_rejected(cli):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (2**50,)})
    for member in (header.getvalue(), header.getvalue().replace(b"}", b"(")):
        with zipfile.ZipFile("g.npz", "w") as archive:
            archive.writestr("x.npy", member)
        assert "g.npz is not an .npz file" in cli("run sum.mp g.npz", 1)
    for name in ("w.pt", "w.safetensors"):
        Path(name).write_bytes(Path(name).read_bytes()[:-3])
        assert "neither a whole" in cli(f"run m.mp g.json --set d=1 --weights {name}", 1)


@pytest.mark.parametrize(
    ("scale", "status", "message"),
    [
        (torch.ones(1, dtype=torch.float64), 0, RESULT),
        (torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16)), 0, RESULT),
        (torch.ones(1, 1), 1, "`scale` must have shape [1], not [1, 1]"),
        (torch.ones(1, dtype=torch.complex64), 1, "`scale` must be torch.float32, not torch.complex64"),
        (torch.ones(1, device="meta"), 1, "`scale` must be a plain dense tensor"),
        ([1.0], 1, "`scale` must be a tensor, not list"),
    ],
)
def test_weights_are_cast_or_rejected_by_type_and_shape(cli, scale, status, message):
    torch.save({"scale": scale}, "a.pt")
    assert message in cli("run m.mp g.json --set d=1 --weights a.pt", status)


def test_weights_materialize_a_lazy_size(cli):
    assert json.loads(cli("run m.mp g.json --set d=-1 --weights w.pt")) == {"a": [[0], [7]]}


def test_no_command_overwrites_its_input_files(cli):
    Path("a.mp").write_text("from sum import Sum")
    Path("link.json").symlink_to("g.json")
    assert "would overwrite g.json" in cli("run sum.mp g.json -o link.json", 2)
    assert "would overwrite w.pt" in cli("run m.mp g.json --set d=1 --weights w.pt -o w.pt", 2)
    assert "would overwrite sum.mp" in cli("compile a.mp --model Sum --to ir -o sum.mp", 2)


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (OSError(28, "No space left"), 1)])
@pytest.mark.parametrize(
    "line", ["fmt m.mp", "run sum.mp g.json -o old.json", "compile sum.mp --to torch -o w.pt", "new a"]
)
def test_interrupted_command_changes_no_file(cli, monkeypatch, line, error, status, step):
    def raise_error(*_):
        raise error

    cli("run sum.mp g.json -o old.json")  # The kernel cache writes files too.
    Path("old.json").write_text("{}")
    before = {x: x.read_bytes() for x in Path().iterdir()}
    monkeypatch.setattr(os, step, raise_error)
    cli(line, status)
    assert {x: x.read_bytes() for x in Path().iterdir()} == before


def test_atomic_write_preserves_link_mode_and_owner_and_uses_a_private_file(tmp_path, monkeypatch):
    file, link, modes = tmp_path / "file", tmp_path / "link", []
    file.write_text("old")
    file.chmod(0o640)
    link.symlink_to(file)
    if os.geteuid() == 0:
        os.chown(file, 1234, 5678)
    before = file.stat()
    monkeypatch.setattr(os, "fsync", lambda descriptor: modes.append(stat.S_IMODE(os.fstat(descriptor).st_mode)))
    write_atomically(link, b"new")
    after = file.stat()
    assert link.is_symlink() and file.read_text() == "new" and modes == [0o600]
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)


def test_read_only_file_or_directory_is_not_replaced(cli, monkeypatch):
    assert "out/: " in cli("compile sum.mp --to ir -o out/", 1) and not Path("out").exists()
    monkeypatch.setattr(os, "access", lambda *_: False)  # The superuser may write to anything.
    assert "g.json: Permission denied" in cli("compile sum.mp --to ir -o g.json", 1)
    assert Path("g.json").read_text() == FILES["g.json"]
